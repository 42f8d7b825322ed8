"""One set of keys on many servers: topology, identity, routing and conditional writes."""

# A Filebeat input for `remedis slowlog --ndjson /var/log/remedis/slowlog.ndjson`.
filebeat.inputs:
  - type: filestream
    id: remedis-slowlog
    paths:
      - /var/log/remedis/slowlog*.ndjson
    parsers:
      - ndjson:
          target: ""
          overwrite_keys: true
          add_error_key: true
    processors:
      # With its id as the document's, an event that Filebeat sends twice is stored once.
      - fingerprint:
          fields: [event.id]
          target_field: "@metadata._id"

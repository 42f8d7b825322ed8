"""The Ansible collection remedis.redis, which has a module for each task."""

# Variables for every host. group_vars/cache.yml would hold those of the group `cache`.

# Keep passwords out of this file. REDISCLI_AUTH serves the hosts that have none here.
# redis_username: remedis
# redis_password: "{{ lookup('env', 'REDIS_PASSWORD') }}"

# With access to the servers' files, `harden` edits them and verifies that the settings will last.
# ansible_user: ops
# ansible_become: true

# Settings for `harden`, beside its baseline.
# redis_config:
#   maxmemory-policy: allkeys-lru

# yaml-language-server: $schema=schema.json
# Install the new server program on every machine first, without a restart. Then:
# remedis play playbooks/rolling-upgrade.yml --limit GROUP -e version=7.4
- name: Check before the upgrade
  hosts: all
  serial: 100%  # so that one host's failure stops the playbook
  tasks:
    - name: Look at the fleet
      doctor:
      register: health
      failed_when: health.failed or health.findings | selectattr('severity', 'eq', 'critical') | list | length > 0

- name: Rolling upgrade
  hosts: all
  tasks:
    - name: Restart, replicas first and with a failover before each primary
      restart:
      register: restarted

    - name: Every server and Sentinel runs the new one
      assert:
        that: >-
          ((restarted.tables.releases | selectattr('server', 'eq', inventory_hostname) | first).version ~ '.')
          .startswith(version ~ '.')
        fail_msg: "It does not run {{ version }}"
      when: version is defined and not ansible_check_mode

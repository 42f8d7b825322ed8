# yaml-language-server: $schema=schema.json
# remedis play playbooks/harden.yml --check
- name: Harden the fleet
  hosts: all
  serial: [1, 25%] # one server first; a failure stops the rest
  tasks:
    - name: Lazy freeing and a finer slowlog
      harden:

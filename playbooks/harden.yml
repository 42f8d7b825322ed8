# remedis play playbooks/harden.yml --check
- name: Harden every server, two at a time
  hosts: all
  tasks:
    - name: Lazy freeing and a finer slowlog
      harden:

# yaml-language-server: $schema=schema.json
# remedis play playbooks/weekly-report.yml
# To post it, set REMEDIS_NOTIFY to an Apprise URL.
- name: Weekly report
  hosts: all
  schedule: "0 9 * * mon"
  tasks:
    - name: Find the big keys
      bigkeys:
        since: 8d  # a day more than a week, so that last week's report is within it
        csv: bigkeys.csv
        html: bigkeys.html
        notify: "{{ lookup('env', 'REMEDIS_NOTIFY', default='').split() }}"

    - name: Digest the slow commands
      slowlog:
        since: 7d

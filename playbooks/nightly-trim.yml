# yaml-language-server: $schema=schema.json
# remedis play playbooks/nightly-trim.yml --check
# remedis schedule playbooks/nightly-trim.yml --install
- name: Nightly trim
  hosts: all
  schedule: "30 3 * * *"
  vars:
    keep: 10000
    finished_campaigns: []
  tasks:
    - name: Keep the top of each leaderboard
      trim:
        match: "rank:daily:*"
        keep_highest: "{{ keep }}"
      when: keep > 0
      tags: [leaderboards]

    - name: Archive and drop the coupons of {{ item }}
      delete:
        key: "promo:activity:{{ item }}:coupons"
        archive: "coupons-{{ item }}.ndjson"
      loop: "{{ finished_campaigns }}"
      tags: [campaigns]

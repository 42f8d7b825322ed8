"""Jobs for systemd, cron and Kubernetes, made from a playbook's schedules."""

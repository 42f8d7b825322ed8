# The image for the CronJob that `remedis schedule --format kubernetes` writes.
FROM python:3.13-slim
RUN apt-get update && apt-get install -y --no-install-recommends openssh-client && rm -r /var/lib/apt/lists/*
COPY requirements.txt pyproject.toml README.md LICENSE /src/
RUN pip install --no-cache-dir -r /src/requirements.txt
COPY remedis /src/remedis
COPY inventory /src/inventory
COPY playbooks /src/playbooks
COPY templates /src/templates
RUN pip install --no-cache-dir --no-deps /src && rm -r /src && useradd --uid 10001 --create-home remedis
USER 10001
ENTRYPOINT ["remedis"]

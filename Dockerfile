FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY requirements.lock ./
RUN python3 -m venv /opt/ti-watchdog \
    && /opt/ti-watchdog/bin/pip install --no-cache-dir --disable-pip-version-check \
        --require-hashes --requirement requirements.lock
COPY pyproject.toml README.md ./
COPY docs docs
COPY watchdog watchdog
RUN /opt/ti-watchdog/bin/pip install --no-cache-dir --disable-pip-version-check --no-deps . \
    && /opt/ti-watchdog/bin/pip uninstall --yes pip setuptools

FROM python:3.11-slim-bookworm
COPY --from=build /opt/ti-watchdog /opt/ti-watchdog
# The only place that is written to, by whichever user the platform picks.
RUN install --directory --mode=1777 /var/lib/ti-watchdog
VOLUME /var/lib/ti-watchdog
# Database drivers ask for a home and a user name, which an arbitrary UID lacks.
ENV PATH=/opt/ti-watchdog/bin:$PATH \
    HOME=/var/lib/ti-watchdog \
    USER=ti-watchdog \
    TMPDIR=/var/lib/ti-watchdog \
    TI_WATCHDOG__STATE__DIR=/var/lib/ti-watchdog \
    TI_WATCHDOG__HTTP__LISTEN=0.0.0.0:9742
WORKDIR /
USER 10001:10001
EXPOSE 9742
ENTRYPOINT ["ti-watchdog"]
CMD ["run"]

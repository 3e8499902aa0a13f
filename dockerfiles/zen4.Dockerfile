# onnxruntime for zen4 (linux/amd64), rendered by `toolkit dockerfile`.
# `toolkit build --context DIR` writes this file with all that it copies. Then:
#     docker build --platform linux/amd64 DIR

FROM python:3.12-slim-bookworm AS base
# The network is needed only if the base lacks Python 3.11 or later.
# hadolint ignore=DL3002
USER 0
# hadolint ignore=DL3008,DL3040,DL3041,SC2086
RUN set -eu; debs=""; rpms=""; \
    for name in python3 python3.12 python3.11 python3.13; do \
        if "$name" -c "import sys, venv; sys.exit(sys.version_info < (3, 11))" 2>/dev/null; then \
            python="$name"; break; \
        fi; \
    done; \
    if [ -z "${python:-}" ]; then \
        debs="python3"; rpms="python3.12"; \
        if grep -qs "^VERSION_CODENAME=jammy" /etc/os-release; then debs="python3.11"; fi; \
    fi; \
    if [ -z "$debs" ]; then exit 0; fi; \
    if command -v apt-get >/dev/null; then \
        apt-get update; \
        DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $debs; \
        rm -rf /var/lib/apt/lists/*; \
    else \
        installer="$(command -v dnf || command -v microdnf)"; \
        "$installer" install -y --setopt=install_weak_deps=0 $rpms; \
        "$installer" clean all; \
    fi

FROM base AS packages
COPY wheels /wheels
# onnxruntime==1.32.0; requirements.txt locks every wheel by version and hash.
# pip runs from its own wheel, so the base needs none and the image gets none.
# hadolint ignore=DL3013,DL3042
RUN set -eu; \
    for name in python3 python3.12 python3.11 python3.13; do \
        if "$name" -c "import sys; sys.exit(sys.version_info < (3, 11))" 2>/dev/null; then break; fi; \
    done; \
    "$name" -m venv --without-pip /opt/toolkit/venv; \
    /opt/toolkit/venv/bin/python /wheels/pip.whl/pip --isolated --disable-pip-version-check \
        install --no-cache-dir --no-compile --no-index --find-links /wheels \
        --require-hashes --requirement /wheels/requirements.txt; \
    rm -rf /opt/toolkit/venv/lib/python3*/site-packages/numpy/*/tests; \
    /opt/toolkit/venv/bin/python -m compileall -qq -j0 --invalidation-mode unchecked-hash \
        /opt/toolkit/venv/lib || true

FROM packages AS code
COPY code /opt/toolkit/code
RUN /opt/toolkit/venv/bin/python -m compileall -q --invalidation-mode unchecked-hash /opt/toolkit/code

FROM base
COPY --from=packages /opt/toolkit/venv /opt/toolkit/venv
COPY --from=code /opt/toolkit/code /opt/toolkit/code
# HOME and USER let any --user work, though it has no entry in /etc/passwd.
ENV PATH="/opt/toolkit/code/bin:/opt/toolkit/venv/bin:$PATH" \
    PYTHONPATH="/opt/toolkit/code" \
    HOME="/tmp" \
    USER="toolkit" \
    TOOLKIT_HOME="/tmp/toolkit" \
    TOOLKIT_IN_IMAGE="1" \
    TOOLKIT_BACKEND="onnxruntime" \
    TOOLKIT_TARGET="zen4" \
    TOOLKIT_TARGET_FEATURES="avx2 avx512f avx512_vnni avx512_bf16" \
    TOOLKIT_NEEDED_FEATURES="sse4_2" \
    ORT_DISABLE_TELEMETRY="1"
USER 10001:10001
# It checks the CPU and fits the thread counts to the container's limits, then runs the command.
ENTRYPOINT ["/opt/toolkit/venv/bin/python", "-m", "toolkit.start"]
CMD ["toolkit", "detect"]
LABEL org.opencontainers.image.title="toolkit" \
    org.opencontainers.image.description="onnxruntime for zen4" \
    org.opencontainers.image.version="0.1.0" \
    org.opencontainers.image.base.name="python:3.12-slim-bookworm" \
    toolkit.backend="onnxruntime" \
    toolkit.packages="onnxruntime==1.32.0" \
    toolkit.target="zen4"

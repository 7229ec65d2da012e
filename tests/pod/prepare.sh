#!/usr/bin/env bash
# Gives Debian 12 what `make test-pod` needs: packages, and an account for rootless podman.
set -euo pipefail
account=ti-watchdog-pods
packages=(
    aardvark-dns acl buildah catatonit git iptables mmdebstrap netavark podman procps
    prometheus prometheus-alertmanager runc slirp4netns systemd systemd-container uidmap
)

if ((EUID != 0)); then
    echo "make test-pod needs root, to install packages and to enforce the pods' limits." >&2
    exit 1
fi
if ! dpkg-query --show --showformat='${db:Status-Status}\n' "${packages[@]}" 2>&1 |
    awk '$0 != "installed" { exit 1 }'; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        -o Dpkg::Use-Pty=0 "${packages[@]}" >/dev/null
fi

# Not a system account, which would get no subordinate ids.
id "$account" >/dev/null 2>&1 || useradd --create-home --shell /usr/sbin/nologin "$account"
install --directory --owner="$account" --mode=700 "/run/$account"
# A pod's network needs this device, which udev opens to everyone where it runs.
runuser --user "$account" -- test -w /dev/net/tun || setfacl --modify "user:$account:rw" /dev/net/tun

runuser --user "$account" -- sh -e <<'SETTINGS'
mkdir -p ~/.config/containers
cd ~/.config/containers
printf '[storage]\ndriver = "overlay"\n' >storage.conf
# crun fails on hybrid cgroups, and the account has no systemd session.
printf '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n' >containers.conf
printf '[containers]\nlog_driver = "k8s-file"\n' >>containers.conf
SETTINGS

#!/bin/sh
# Unpacks QEMU and Arm's C library, which some tests need, from the system's apt sources into a folder such as a venv.
# It needs no root, and changes nothing outside that folder.
set -eu
prefix=$(cd "$1" && pwd)
scratch=$(mktemp -d "$prefix/qemu.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir -p lists/partial cache

# The system's own lists of packages may be stale or absent, and only root can renew them.
private_apt() {
    apt-get -qq -o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch/cache" -o APT::Sandbox::User="$(id -un)" "$@"
}

unpack() {
    private_apt download "$1"
    dpkg-deb --extract "$1"_*.deb .
}

# An update would also run the system's hooks, which write to the system's folders.
printf '#clear APT::Update;\n' >no-hooks.conf
private_apt -c no-hooks.conf update
unpack libc6-arm64-cross
unpack qemu-user
suffix=
if ! usr/bin/qemu-aarch64 --version >/dev/null 2>&1; then
    # Before Debian 13, only this larger package runs without further libraries.
    unpack qemu-user-static
    suffix=-static
fi

mkdir -p "$prefix/bin"
cp -R usr/aarch64-linux-gnu "$prefix"
cp "usr/bin/qemu-x86_64$suffix" "$prefix/bin/qemu-x86_64"
cp "usr/bin/qemu-aarch64$suffix" "$prefix/bin/qemu-aarch64"

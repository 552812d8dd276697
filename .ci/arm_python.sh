# Sourced after copy.sh: `make_arm_python PACKAGE...` unpacks Debian's arm64 Python into $arm_root, and
# `arm_python CPU ARGUMENT...` runs it under qemu-user.
arm_root=$scratch/arm

arm_apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)" \
        -o Dir::State::Status="$scratch/arm_apt/status" -o Dir::State::Lists="$scratch/arm_apt" -o Dir::Cache="$scratch/arm_apt" "$@"
}

make_arm_python() {
    mkdir -p "$scratch/arm_apt/partial" && touch "$scratch/arm_apt/status"
    arm_apt update
    arm_apt install --download-only --no-install-recommends python3-minimal libpython3-dev libstdc++6
    for package in "$scratch"/arm_apt/archives/*.deb; do dpkg --extract "$package" "$arm_root"; done
    arm_version=$(readlink "$arm_root/usr/bin/python3" | tr -d a-z)
    python -m pip install -qq --target "$arm_root/site" --python-version "$arm_version" --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_17_aarch64 --platform manylinux2014_aarch64 "$@"
    python -m compileall -q "$arm_root/usr/lib/python$arm_version" # much quicker than under emulation
}

arm_python() { PYTHONPATH=$PWD:$arm_root/site qemu-aarch64 -L "$arm_root" -cpu "$1" "$arm_root/usr/bin/python3" "${@:2}"; }

# Sourced by the checks that build: moves to a copy of the checkout, so that its own extension stays as it is.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/copy"
(cd "$checkout" && git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$scratch/copy")
cd "$scratch/copy"
export OPENBLAS_NUM_THREADS=1

# With these flags zig builds the extension in seconds. A plain -O0 would make it build its own libraries again.
UNOPTIMIZED="-Xclang -O0 -Dalways_inline=unused -Wno-frame-larger-than"

build() { CFLAGS="$*" python setup.py --quiet build_ext --inplace --force; }

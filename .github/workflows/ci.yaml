# Tests every change. A tag such as v0.1.0 also releases the image and the charts, signed and with an SBOM, to the
# registry that the repository variable REGISTRY names. It must accept the workflow's own token.
name: ci

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - run: rustup toolchain install 1.95 --profile default && rustup default 1.95
      - run: .ci/run

  image:
    if: github.ref_type == 'tag'
    needs: test
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: |
          docker buildx build --push --build-arg "JOINER_COMMIT=${GITHUB_SHA:0:7}" \
            --tag "$REGISTRY/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCH" .

  archive:
    if: github.ref_type == 'tag'
    needs: test
    strategy:
      matrix:
        runner: [ubuntu-22.04, ubuntu-22.04-arm, macos-latest]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: scripts/package archives
      - uses: actions/upload-artifact@v4
        with:
          name: archive-${{ matrix.runner }}
          path: archives

  release:
    needs: [image, archive]
    runs-on: ubuntu-latest
    permissions:
      contents: write
      packages: write
      id-token: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: archive-*
          merge-multiple: true
      - uses: sigstore/cosign-installer@v3
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ github.token }}
      # A static binary does not show its crates, so the SBOM is made from the lock file.
      - uses: anchore/sbom-action@v0
        with:
          file: Cargo.lock
          output-file: sbom.spdx.json
          upload-artifact: false
      - run: |
          image=$REGISTRY/${GITHUB_REPOSITORY,,} version=${GITHUB_REF_NAME#v}
          docker buildx imagetools create --tag "$image:$version" "$image:$version-amd64" "$image:$version-arm64"
          digest=$(docker buildx imagetools inspect "$image:$version" --format '{{json .Manifest}}' | jq -r .digest)
          cosign sign --yes "$image@$digest"
          cosign attest --yes --type spdxjson --predicate sbom.spdx.json "$image@$digest"

          IMAGE=$image yq -i '.controller.image.repository = strenv(IMAGE)' deploy/charts/joiner/values.yaml
          for chart in joiner joiner-crd; do
            helm package "deploy/charts/$chart" --version "$version" --app-version "$version"
            helm push "$chart-$version.tgz" "oci://$image/charts"
            cosign sign --yes "$image/charts/$chart:$version"
          done
          sha256sum ./*.tar.gz > SHA256SUMS
          cosign sign-blob --yes --bundle SHA256SUMS.sigstore SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --generate-notes sbom.spdx.json SHA256SUMS* ./*.tar.gz ./*.tgz deploy/cloudformation.yaml

# A tag such as v0.2.0 makes a draft release with the program for Linux, macOS and Windows.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          # The oldest Ubuntu on offer, since the program needs at least the glibc that it was built with.
          - { os: ubuntu-22.04, name: rotary-linux-x86_64 }
          - { os: macos-latest, name: rotary-macos-arm64 }
          - { os: windows-latest, name: rotary-windows-x86_64 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    env:
      NAME: ${{ matrix.name }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      # Without this, the program would need Microsoft's C runtime to be installed.
      - run: echo "RUSTFLAGS=-C target-feature=+crt-static" >> "$GITHUB_ENV"
        if: runner.os == 'Windows'
      - run: cargo install --locked --path . --root installed
      - run: installed/bin/rotary --version
      - run: mkdir "$NAME" && cp installed/bin/* README.md LICENSE* "$NAME"
      - run: if [ "$RUNNER_OS" = Windows ]; then 7z a "$NAME.zip" "$NAME"; else tar czf "$NAME.tar.gz" "$NAME"; fi
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: ${{ matrix.name }}.*
          if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum rotary-* > SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --draft --generate-notes rotary-* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}

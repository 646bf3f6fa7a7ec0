name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  # It builds and tests the very files that are published.
  test:
    uses: ./.github/workflows/ci.yml
  publish:
    needs: test
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: Check that the tag names this version
        run: test -f "dist/devsan-${GITHUB_REF_NAME#v}-x86_64-linux.tar.gz"
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes-file CHANGELOG.md
        env:
          GH_TOKEN: ${{ github.token }}
      - name: Try the release as its users get it
        uses: ./
        with:
          repository: ${{ github.repository }}
          run: devsan --version

# describe_commit: prints a .git_archival.txt for the working folder, if its project takes its version from git.
# setuptools-scm and hatch-vcs read that file where there is no repository.
takes_version_from_git() {
  grep -qsE 'setuptools.scm|use_scm_version|hatch.vcs' pyproject.toml setup.py setup.cfg
}
describe_commit() {
  takes_version_from_git || return 0
  if commit=$(git rev-parse -q --verify HEAD 2>/dev/null); then
    name=$(git describe --tags --long --match '*[0-9]*' 2>/dev/null) || name=0.0-$(git rev-list --count HEAD)-g$(git rev-parse --short HEAD)
    printf 'node: %s\ndescribe-name: %s\n' "$commit" "$name"
  elif ! { [ -e PKG-INFO ] || grep -qs '^node: [0-9a-f]' .git_archival.txt; }; then
    echo 'describe-name: 0.0'
  fi
}

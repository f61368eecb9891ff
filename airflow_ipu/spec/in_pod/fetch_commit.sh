# fetch_commit URL REF SUBDIR SECRET_FOLDER: checks REF out in the working folder, and prints its commit.
# Airflow's worker runs this, and so does a pod that clones. It needs describe_commit.sh.
fetch_commit() (
  set -e
  export GIT_TERMINAL_PROMPT=0 GIT_ALLOW_PROTOCOL=http:https:ssh:git:file GIT_LFS_SKIP_SMUDGE=1 SECRET="$4"
  git init -q . >&2
  git config remote.origin.url "$1"
  if [ -e "$SECRET/password" ] || [ -e "$SECRET/token" ]; then
    # The empty helper turns off any that would save the password.
    git config credential.helper ''
    git config --add credential.helper '!answer() {
      printf "username=%s\n" "$(cat "$SECRET/username" 2>/dev/null || echo git)"
      printf "password=%s\n" "$(cat "$SECRET/password" 2>/dev/null || cat "$SECRET/token")"
    }; answer'
  fi
  if [ -e "$SECRET/ssh-privatekey" ]; then
    # ssh refuses a key that others may read, or that lacks its last newline.
    export KEY="$PWD/.git/key"
    trap 'rm -f "$KEY"' EXIT
    (umask 077; { cat "$SECRET/ssh-privatekey"; echo; } > "$KEY")
    export GIT_SSH_COMMAND='ssh -i "$KEY" -o BatchMode=yes -o IdentitiesOnly=yes -o UserKnownHostsFile="$SECRET/known_hosts"'
  fi
  if git fetch -q --depth 1 origin "$2" 2>/dev/null; then
    commit=$(git rev-parse 'FETCH_HEAD^{commit}')
  else
    # A commit's short name cannot be fetched, and some servers cannot leave out the history.
    git fetch -q --update-head-ok --tags origin '+refs/heads/*:refs/heads/*' '+HEAD:refs/default'
    case $2 in HEAD | HEAD[~^]*) name=refs/default${2#HEAD} ;; *) name=${2#origin/} ;; esac
    commit=$(git rev-parse -q --verify "$name^{commit}") || { echo "There is no branch, tag or commit $2." >&2; exit 1; }
  fi
  git -c core.autocrlf=false checkout -q -f --detach "$commit"
  [ -d "./$3" ] || { echo "Commit $commit has no folder $3." >&2; exit 1; }
  if (cd "./$3" && takes_version_from_git); then
    git fetch -q --tags --unshallow origin 2>/dev/null || git fetch -q --tags origin
    (cd "./$3" && rm -f .git_archival.txt && describe_commit > .git_archival.txt)
  fi
  echo "$commit"
)

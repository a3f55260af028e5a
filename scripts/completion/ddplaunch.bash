# shellcheck shell=bash
# Completion for bash. ddplaunch knows its own words; where it offers none, bash offers files.
_ddplaunch() {
  mapfile -t COMPREPLY < <("${1/#\~/$HOME}" --complete "${COMP_WORDS[@]:1:COMP_CWORD-1}" "$2" 2>/dev/null)
  # The first word may be a program as well as a subcommand.
  if ((COMP_CWORD == 1 && ${#COMPREPLY[@]} > 0)); then
    compopt -o filenames 2>/dev/null
    mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(compgen -f -- "$2")
  fi
}
complete -o default -F _ddplaunch ddplaunch

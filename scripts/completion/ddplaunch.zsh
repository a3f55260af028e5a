#compdef ddplaunch
# Completion for zsh. ddplaunch knows its own words; where it offers none, zsh offers files.
_ddplaunch() {
  local -a offered
  offered=(${(f)"$(${~words[1]} --complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  compadd -a offered
  if (( CURRENT == 2 || ! $#offered )); then _files; fi
}
if [[ $funcstack[1] == _ddplaunch ]]; then _ddplaunch; else compdef _ddplaunch ddplaunch; fi

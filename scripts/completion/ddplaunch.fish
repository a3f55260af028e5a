# Completion for fish. ddplaunch knows its own words, and fish adds files.
function __ddplaunch_words
    set -l typed (commandline -opc)
    set -l current (commandline -ct)
    $typed[1] --complete $typed[2..-1] "$current" 2>/dev/null
end
complete -c ddplaunch -a '(__ddplaunch_words)'

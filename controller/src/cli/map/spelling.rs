//! `mpirun` writes long options with one dash, as in `-np 4 -bynode`, and clap with two.

use std::ffi::OsString;

use clap::{Arg, Command};

/// Adds a second dash to the long options of `lockstep map` and `submit`. It stops at the first word
/// that is no option, since the rest belongs to the user's program.
pub fn with_two_dashes(program: &Command, mut words: Vec<OsString>) -> Vec<OsString> {
    let mut rest = words.iter_mut().skip(1);
    let mut command = None;
    while let Some(word) = rest.next() {
        let Some(text) = word.to_str().filter(|&text| text != "--") else { break };
        let Some(flag) = text.strip_prefix('-') else {
            let maps = |it: &&Command| it.get_arguments().any(|arg| is_named(arg, "map-by"));
            match program.find_subcommand(text).filter(maps) {
                Some(found) if command.is_none() => command = Some(found),
                _ => break,
            }
            continue;
        };
        let is_long = flag.starts_with('-');
        let name = flag.trim_start_matches('-').split('=').next().unwrap_or_default();
        let letter = name.parse::<char>().ok().filter(|_| !is_long);
        let arg = command.into_iter().flat_map(Command::get_arguments).find(|arg| match letter {
            Some(letter) => has_letter(arg, letter),
            None => is_named(arg, name),
        });
        // The long options that the command itself lacks are global, and all take a value.
        let takes_value = arg.map_or(is_long, |arg| arg.get_action().takes_values());
        let value_follows = takes_value && !flag.contains('=');
        if arg.is_some() && !is_long && letter.is_none() {
            *word = format!("-{text}").into();
        }
        if value_follows {
            rest.next();
        }
    }
    words
}

fn is_named(arg: &Arg, name: &str) -> bool {
    arg.get_long() == Some(name) || arg.get_all_aliases().is_some_and(|all| all.contains(&name))
}

fn has_letter(arg: &Arg, letter: char) -> bool {
    arg.get_short() == Some(letter)
        || arg.get_all_short_aliases().is_some_and(|all| all.contains(&letter))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    fn respelled(line: &str) -> String {
        let words = line.split(' ').map(Into::into).collect();
        super::with_two_dashes(&crate::cli::Cli::command(), words)
            .join(" ".as_ref())
            .display()
            .to_string()
    }

    #[test]
    fn only_our_own_options_get_a_second_dash() {
        assert_eq!(
            respelled("lockstep --site s map -H a -bynode -n2 -np=2 -hostfile -np app -np 3"),
            "lockstep --site s map -H a --bynode -n2 --np=2 --hostfile -np app -np 3"
        );
        for line in ["lockstep run map -np 2", "lockstep map -- -np", "lockstep doctor -json"] {
            assert_eq!(respelled(line), line);
        }
    }
}

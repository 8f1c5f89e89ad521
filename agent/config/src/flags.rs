//! Makes settings the defaults of a command line's flags.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, Parser, value_parser};

use crate::bindings::bound;
use crate::catalog::SiteCatalog;
use crate::choice::{ConfigChoice, VariantChoice};
use crate::error::{ConfigError, ValueOrigin};

/// This command runs even if the configuration is broken: an operator must always be able to thaw.
const RESCUE_COMMAND: &str = "thaw";

/// Parses this process's command line as `T::parse` would, with `--site`, `--variant` and
/// `--config` added, and with defaults from the configuration.
pub fn parse<T: Parser>() -> Result<(T, ConfigChoice), ConfigError> {
    parse_from(std::env::args_os().collect())
}

/// As [`parse`], for these arguments. The first is the program's name.
pub fn parse_from<T: Parser>(words: Vec<OsString>) -> Result<(T, ConfigChoice), ConfigError> {
    let mut command = T::command().args(choosing_flags());
    let mut choice = ConfigChoice::default();
    // The first pass finds the configuration. It allows a missing flag, which the files may supply.
    if let Ok(first_pass) = command.clone().ignore_errors(true).try_get_matches_from(&words) {
        let outcome = choose(&first_pass).and_then(|chosen| {
            choice = chosen;
            configure(command.clone(), &first_pass, &choice)
        });
        match outcome {
            Ok(configured) => command = configured,
            Err(error) if first_pass.subcommand_name() == Some(RESCUE_COMMAND) => {
                eprintln!("ignoring the configuration: {}", error.to_string().escape_debug());
            }
            Err(error) => return Err(error),
        }
    }
    let matches = command.try_get_matches_from_mut(words).unwrap_or_else(|error| error.exit());
    let parsed = T::from_arg_matches(&matches);
    Ok((parsed.unwrap_or_else(|error| error.format(&mut command).exit()), choice))
}

/// `--site`, `--variant` and `--config`, which [`parse`] adds to every command.
pub fn choosing_flags() -> [Arg; 3] {
    let flag = |name| Arg::new(name).long(name).global(true).help_heading("Configuration");
    [
        flag("site").value_name("NAME").help("Take defaults from this site"),
        (flag("variant").value_name("GROUP=NAME").action(ArgAction::Append).value_delimiter(','))
            .value_parser(value_parser!(VariantChoice))
            .help("Choose a variant of access, config, tuning or layout"),
        (flag("config").value_name("PATH").action(ArgAction::Append))
            .value_parser(value_parser!(PathBuf))
            .help("Also read this configuration file or directory"),
    ]
}

fn choose(matches: &ArgMatches) -> Result<ConfigChoice, ConfigError> {
    let mut choice = ConfigChoice::from_environment()?;
    choice.files.extend(matches.get_many("config").into_iter().flatten().cloned());
    if let Some(site) = matches.get_one::<String>("site") {
        choice = choice.site(site);
    }
    Ok(matches
        .get_many("variant")
        .into_iter()
        .flatten()
        .cloned()
        .fold(choice, ConfigChoice::variant))
}

fn configure(
    program: Command,
    first_pass: &ArgMatches,
    choice: &ConfigChoice,
) -> Result<Command, ConfigError> {
    let (command, given) = match first_pass.subcommand() {
        Some((name, given)) => (program.find_subcommand(name), given),
        None => (Some(&program), first_pass),
    };
    // Hidden commands run inside jobs, which a file edited meanwhile must not break.
    let Some(command) = command.filter(|it| !it.is_hide_set() && bound(it).next().is_some()) else {
        return Ok(program);
    };
    let settings = SiteCatalog::load(&choice.files)?.resolve(choice)?;
    let mut defaults = Vec::new();
    for (binding, flag) in bound(command) {
        let source = given.value_source(flag.get_id().as_str());
        let is_given = source.is_some_and(|source| source != ValueSource::DefaultValue);
        let setting = settings.get(binding.key);
        if !is_given && setting.origin != ValueOrigin::BuiltIn {
            let value = binding.flag_value(&setting)?;
            // clap wants a `'static` default, hence the leak.
            defaults.extend(value.map(|value| (flag.get_id().clone(), &*value.leak())));
        }
    }
    let apply = |command: Command| {
        command.mut_args(|flag| match defaults.iter().find(|(id, _)| id == flag.get_id()) {
            Some(&(_, value)) => flag.default_value(value).required(false),
            None => flag,
        })
    };
    Ok(match first_pass.subcommand_name() {
        Some(name) => program.mut_subcommand(name, apply),
        None => apply(program),
    })
}

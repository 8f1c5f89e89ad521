//! Which key gives which flag its default.

use clap::builder::PossibleValue;
use clap::{Arg, Command, ValueEnum};

use crate::catalog::SiteCatalog;
use crate::choice::ConfigChoice;
use crate::error::ConfigError;
use crate::keys::{FreezerName, PlacementName, ProbeName, SchedulerName};
use crate::settings::ListedSetting;

pub(crate) struct FlagBinding {
    pub key: &'static str,
    flag: &'static str,
    /// The commands whose flag it is. Empty for every command that has such a flag.
    commands: &'static [&'static str],
    form: FlagForm,
}

/// How a key's value becomes a flag's.
#[derive(Clone, Copy)]
enum FlagForm {
    AsWritten,
    /// Variables are expanded.
    Path,
    /// A number, to which this unit is added.
    Unit(&'static str),
    /// One of these words, all of which the flag must accept.
    OneOf(fn() -> Vec<PossibleValue>),
}
use FlagForm::{AsWritten, OneOf, Path, Unit};

const BINDINGS: &[FlagBinding] = &[
    bind("resource.topology", "topology", &["serve"], Path),
    bind("service.state_dir", "state-dir", &[], Path),
    bind("service.key_file", "key", &["serve", "node-agent"], Path),
    bind("service.controller", "controller", &["node-agent"], AsWritten),
    bind("service.listen", "listen", &["serve"], AsWritten),
    bind("service.agent_metrics", "metrics", &["node-agent"], AsWritten),
    bind("service.controller_metrics", "metrics", &["serve"], AsWritten),
    bind("config.scheduler", "policy", &["corun", "serve"], OneOf(words::<SchedulerName>)),
    bind("config.placement", "algorithm", &["serve"], OneOf(words::<PlacementName>)),
    bind("config.probe", "probe", &[], OneOf(words::<ProbeName>)),
    bind("config.budget", "budget", &[], AsWritten),
    bind("config.freezer", "freezer", &[], OneOf(words::<FreezerName>)),
    bind("config.mpi_launch_method", "mpirun", &[], Path),
    bind("tuning.timeslice_ms", "slice", &["corun", "serve"], Unit("ms")),
    bind("tuning.report_interval_ms", "interval", &["top"], Unit("ms")),
    bind("tuning.max_series", "max-series", &["node-agent"], AsWritten),
    bind("tuning.max_series_per_user", "max-series-per-user", &["node-agent"], AsWritten),
    bind("tuning.task_retries", "retries", &["farm"], AsWritten),
    bind("tuning.task_timeout_s", "timeout", &["farm"], Unit("s")),
    bind("tuning.task_grace_s", "grace", &["farm"], Unit("s")),
    bind("tuning.stop_margin_s", "margin", &["pilot"], Unit("s")),
];

const fn bind(
    key: &'static str,
    flag: &'static str,
    commands: &'static [&'static str],
    form: FlagForm,
) -> FlagBinding {
    FlagBinding { key, flag, commands, form }
}

fn words<T: ValueEnum>() -> Vec<PossibleValue> {
    T::value_variants().iter().filter_map(T::to_possible_value).collect()
}

impl FlagBinding {
    /// The setting's value as one would type it after the flag, if it has one.
    pub fn flag_value(&self, setting: &ListedSetting) -> Result<Option<String>, ConfigError> {
        let value = &setting.value;
        Ok(match self.form {
            _ if value.is_null() => None,
            Path => setting.expanded()?,
            Unit(unit) => Some(format!("{value}{unit}")),
            AsWritten | OneOf(_) => {
                Some(value.as_str().map_or_else(|| value.to_string(), Into::into))
            }
        })
    }

    fn flag_in<'c>(&self, command: &'c Command) -> Option<&'c Arg> {
        command.get_arguments().find(|flag| flag.get_long() == Some(self.flag))
    }
}

/// The flags of a command that take their default from a key.
pub(crate) fn bound(command: &Command) -> impl Iterator<Item = (&'static FlagBinding, &Arg)> {
    (BINDINGS.iter())
        .filter(|it| it.commands.is_empty() || it.commands.contains(&command.get_name()))
        .filter_map(|binding| Some((binding, binding.flag_in(command)?)))
}

/// For a program's tests: each way in which the keys and the program's flags have drifted apart.
pub fn unbound_keys(program: &Command) -> Vec<String> {
    let built_in = SiteCatalog::shipped()
        .resolve(&ConfigChoice::default())
        .expect("a default site is shipped");
    let mut faults = Vec::new();
    for command in program.get_subcommands().chain([program]) {
        let name = command.get_name();
        for binding in BINDINGS.iter().filter(|binding| binding.commands.contains(&name)) {
            if binding.flag_in(command).is_none() {
                faults.push(format!("{name} has no --{} for {}", binding.flag, binding.key));
            }
        }
        for (binding @ FlagBinding { key, form, .. }, flag) in bound(command) {
            let value = binding.flag_value(&built_in.get(key)).ok().flatten();
            let default = flag.get_default_values().first().map(|it| it.to_string_lossy());
            if value.is_some() && value.as_deref() != default.as_deref() {
                faults.push(format!("{key} is {value:?}, but {default:?} in {name}"));
            }
            let accepted = flag.get_possible_values();
            let (OneOf(words), false) = (form, accepted.is_empty()) else { continue };
            for word in words().iter().map(PossibleValue::get_name) {
                if !accepted.iter().any(|it| it.matches(word, false)) {
                    faults.push(format!("{name} refuses {key} = {word}"));
                }
            }
        }
    }
    faults
}

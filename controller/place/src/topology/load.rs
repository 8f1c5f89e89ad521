//! Finds a topology file and passes it to the parser for its format.

use std::path::Path;

use lockstep_text::{self as text, InputError};

use super::graph::Topology;
use super::{conf, yaml};

impl Topology {
    /// Reads a topology file, in whichever format it has. In a directory it looks, as Slurm does,
    /// for `topology.yaml` and then for `topology.conf`.
    pub fn load(path: &Path) -> Result<Self, InputError> {
        Self::load_named(path, None)
    }

    /// As [`Self::load`], with a choice among the topologies of a YAML file.
    pub fn load_named(path: &Path, name: Option<&str>) -> Result<Self, InputError> {
        const YAML: &str = "topology.yaml";
        const CONF: &str = "topology.conf";
        let file = match path.is_dir() {
            true if path.join(YAML).exists() => &path.join(YAML),
            true => &path.join(CONF),
            false => path,
        };
        let read = |path: &Path| text::read(path, text::CONFIGURATION_LIMIT);
        let mut topology = Self::read(&read(file)?, name, Some(file), &read)
            .map_err(|error| error.in_file(file))?;
        if file.ends_with(CONF) && file.with_file_name(YAML).exists() {
            topology.warnings.push(format!("Slurm ignores this file, as {YAML} is beside it"));
        }
        Ok(topology)
    }

    /// Reads a topology from text, which may not include other files.
    pub fn parse(text: &str) -> Result<Self, InputError> {
        Self::read(text, None, None, &|_| Err(InputError::new("only a file can include another")))
    }

    fn read(
        text: &str,
        name: Option<&str>,
        file: Option<&Path>,
        include: conf::IncludeReader,
    ) -> Result<Self, InputError> {
        match name {
            _ if yaml::is_yaml(text) => yaml::parse(text, name)?.build(),
            None => conf::parse(text, file, include)?.build(),
            Some(_) => Err(InputError::new("only a YAML file has named topologies")),
        }
    }
}

//! What a caller picks: files, a site and variants.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::error::{ConfigError, ValueOrigin, unknown};

const FILES: &str = "LOCKSTEP_CONFIG";
const SITE: &str = "LOCKSTEP_SITE";
const VARIANTS: &str = "LOCKSTEP_VARIANT";

/// A group of alternatives, of which one is in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum VariantGroup {
    /// A site's `access.schemas`.
    Access,
    /// How jobs are observed, scheduled and launched.
    Config,
    /// Times and limits.
    Tuning,
    /// What a pilot's nodes do.
    Layout,
}

impl VariantGroup {
    /// Every group.
    pub const ALL: [Self; 4] = [Self::Access, Self::Config, Self::Tuning, Self::Layout];
    /// The groups that an agent document has.
    pub(crate) const OF_AGENTS: [Self; 3] = [Self::Config, Self::Tuning, Self::Layout];

    /// The group's name, on the command line and in an agent document.
    pub fn name(self) -> &'static str {
        match self {
            Self::Access => "access",
            Self::Config => "config",
            Self::Tuning => "tuning",
            Self::Layout => "layout",
        }
    }
}

/// One alternative of a group, written `GROUP=NAME`.
#[derive(Clone, Debug)]
pub struct VariantChoice(pub VariantGroup, pub String);

impl FromStr for VariantChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (group, name) =
            text.split_once('=').ok_or("expected GROUP=NAME, as in tuning=batch")?;
        let group = match group.trim() {
            "schemas" | "access.schemas" => "access",
            group => group,
        };
        let known = VariantGroup::ALL.into_iter().find(|known| known.name() == group);
        let known = known.ok_or_else(|| {
            unknown("group", group, VariantGroup::ALL.map(VariantGroup::name).into_iter())
        })?;
        Ok(Self(known, name.trim().into()))
    }
}

/// The files, site and variants that a caller asks for. The files' defaults supply the rest.
#[derive(Clone, Debug, Default)]
pub struct ConfigChoice {
    /// Files and directories to read after the standard ones.
    pub files: Vec<PathBuf>,
    pub(crate) site: Option<(String, ValueOrigin)>,
    pub(crate) variants: BTreeMap<VariantGroup, (String, ValueOrigin)>,
}

impl ConfigChoice {
    /// What `LOCKSTEP_CONFIG`, `LOCKSTEP_SITE` and `LOCKSTEP_VARIANT` ask for.
    pub fn from_environment() -> Result<Self, ConfigError> {
        let text = |name| env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_owned();
        let mut choice = Self::default();
        let files = env::var_os(FILES).unwrap_or_default();
        choice.files.extend(env::split_paths(&files).filter(|path| !path.as_os_str().is_empty()));
        choice.site =
            Some((text(SITE), ValueOrigin::Caller(SITE))).filter(|(name, _)| !name.is_empty());
        for variant in text(VARIANTS).split(',').filter(|variant| !variant.trim().is_empty()) {
            let origin = ValueOrigin::Caller(VARIANTS);
            let VariantChoice(group, name) =
                variant.parse().map_err(|cause| origin.error(cause))?;
            choice.variants.insert(group, (name, origin));
        }
        Ok(choice)
    }

    /// Picks a site.
    pub fn site(self, name: &str) -> Self {
        Self { site: Some((name.into(), ValueOrigin::Caller("--site"))), ..self }
    }

    /// Picks a variant.
    pub fn variant(mut self, VariantChoice(group, name): VariantChoice) -> Self {
        self.variants.insert(group, (name, ValueOrigin::Caller("--variant")));
        self
    }

    /// The environment that makes a child process take its defaults from the documents at `path`.
    pub fn environment_for(path: &Path) -> [(&'static str, &OsStr); 3] {
        [(FILES, path.as_os_str()), (SITE, OsStr::new("")), (VARIANTS, OsStr::new(""))]
    }
}

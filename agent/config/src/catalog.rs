//! Every site and variant that the documents define, and the choice among them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, io};

use crate::check;
use crate::choice::{ConfigChoice, VariantGroup};
use crate::error::{ConfigError, ValueOrigin, unknown};
use crate::files::{self, ConfigDocument};
use crate::json::{self, JsonContent, JsonNode};
use crate::keys::FormatVersion;
use crate::radical::{self, Omissions};
use crate::settings::{PickedEntry, SiteSettings};
use crate::values::{PlainName, label};

/// Named alternatives, gathered from one layer of documents after another.
#[derive(Clone, Debug, Default)]
struct Alternatives {
    /// Each alternative by name, with the number of its layer. `default` is one of the names.
    members: BTreeMap<String, (usize, JsonNode)>,
}

impl Alternatives {
    fn insert(&mut self, layer: usize, name: String, node: JsonNode) -> Result<(), ConfigError> {
        if let Some((_, other)) = self.members.get(&name).filter(|(from, _)| *from == layer) {
            return Err(node.origin.error(format!("{name:?} is also set at {}", other.origin)));
        }
        self.members.insert(name, (layer, node));
        Ok(())
    }

    fn get(&self, name: &str) -> Option<&JsonNode> {
        self.members.get(name).map(|(_, node)| node)
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.members.keys().map(String::as_str).filter(|&name| name != "default")
    }

    fn check_default(&self, kind: &str) -> Result<(), ConfigError> {
        self.get("default").map_or(Ok(()), |node| check::names_one_of(kind, node, || self.names()))
    }

    /// The alternative that is wanted, or else the default.
    fn pick(
        &self,
        kind: &str,
        wanted: Option<&(String, ValueOrigin)>,
    ) -> Result<Option<PickedEntry>, ConfigError> {
        let default =
            || self.get("default").and_then(|it| Some((it.text()?.into(), it.origin.clone())));
        let Some((name, origin)) = wanted.cloned().or_else(default) else { return Ok(None) };
        match self.get(&name).filter(|_| name != "default") {
            Some(node) => Ok(Some(PickedEntry { name, origin, node: node.clone() })),
            None => Err(origin.error(unknown(kind, &name, self.names()))),
        }
    }
}

/// Every site and variant that can be chosen. All are checked as they are added.
#[derive(Clone, Debug, Default)]
pub struct SiteCatalog {
    layers: Vec<Vec<ConfigDocument>>,
    /// The standard directories that this user may not read.
    closed: Vec<PathBuf>,
    sites: Alternatives,
    /// For each site in RADICAL-Pilot's layout, what its translation left out.
    omissions: BTreeMap<String, Omissions>,
    /// The names of the sites in that layout, by their [full names](radical::full_name).
    full_names: BTreeMap<String, String>,
    /// The groups of the agent documents.
    groups: BTreeMap<VariantGroup, Alternatives>,
}

impl SiteCatalog {
    /// The sites and variants that come with Lockstep.
    pub fn shipped() -> Self {
        Self::default().with(files::shipped()).expect("the shipped documents are tested")
    }

    /// The shipped documents, the administrator's, the user's, and then these files and directories.
    pub fn load(more: &[PathBuf]) -> Result<Self, ConfigError> {
        let mut catalog = Self::shipped();
        for directory in files::standard_directories() {
            // `/etc/lockstep` may hold only the cluster's key, and be unreadable to users.
            if fs::read_dir(&directory)
                .is_err_and(|it| it.kind() == io::ErrorKind::PermissionDenied)
            {
                catalog.closed.push(directory);
            } else {
                catalog = catalog.with(files::read(&directory)?)?;
            }
        }
        more.iter().try_fold(catalog, |catalog, path| {
            let documents = files::read(path)?;
            if documents.is_empty() {
                let cause = "the directory has no agent*.json and no resource*.json".into();
                return Err(ConfigError { place: path.display().to_string(), cause });
            }
            catalog.with(documents)
        })
    }

    /// Adds a layer. Its sites, variants and defaults wholly replace earlier ones of the same name.
    pub fn with(mut self, layer: Vec<ConfigDocument>) -> Result<Self, ConfigError> {
        layer.iter().try_for_each(|document| self.add(document))?;
        self.sites.check_default("site")?;
        self.groups.values().try_for_each(|group| group.check_default("variant"))?;
        self.layers.push(layer);
        Ok(self)
    }

    fn add(&mut self, document: &ConfigDocument) -> Result<(), ConfigError> {
        let root = json::parse(&document.name, &document.bytes)?;
        let is_for_agents = is_for_agents(&document.name, &root);
        let JsonContent::Object(mut members) = root.content else {
            return Err(root.origin.error("expected an object"));
        };
        // The version is checked first, or a newer format's keys would be reported as unknown.
        for (_, version) in members.extract_if(.., |(name, _)| name == "schema") {
            check::holds::<FormatVersion>("schema", &version)?;
        }
        for (name, node) in members {
            if is_for_agents {
                self.add_group(&name, &node)?;
            } else {
                self.add_site(&document.name, name, node)?;
            }
        }
        Ok(())
    }

    fn add_group(&mut self, name: &str, variants: &JsonNode) -> Result<(), ConfigError> {
        let Some(group) = VariantGroup::OF_AGENTS.into_iter().find(|group| group.name() == name)
        else {
            let valid = VariantGroup::OF_AGENTS.into_iter().map(VariantGroup::name);
            return Err(variants.origin.error(unknown("key", name, valid)));
        };
        check::group(group, name, variants)?;
        let alternatives = self.groups.entry(group).or_default();
        for (name, variant) in variants.members() {
            alternatives.insert(self.layers.len(), name.into(), variant.clone())?;
        }
        Ok(())
    }

    fn add_site(
        &mut self,
        file: &str,
        mut name: String,
        mut site: JsonNode,
    ) -> Result<(), ConfigError> {
        label(&name).map_err(|cause| site.origin.error(cause))?;
        let is_flat = radical::is_flat(&site);
        if let Some(full) = radical::full_name(file, &name).filter(|_| is_flat) {
            name = self.choose_name(name, full);
        }
        self.omissions.remove(&name);
        if is_flat {
            let omissions;
            (site, omissions) = radical::translate(&name, &site)?;
            self.omissions.insert(name.clone(), omissions);
        }
        match &*name {
            "default" => check::holds::<PlainName>(&name, &site)?,
            _ => check::site(&name, &site)?,
        }
        self.sites.insert(self.layers.len(), name, site)
    }

    /// A site's short name, unless two of RADICAL-Pilot's files use it: then both get their full names.
    fn choose_name(&mut self, short: String, full: String) -> String {
        let (mut name, ending) = (short.clone(), format!(".{short}"));
        let namesakes =
            self.full_names.iter_mut().filter(|(it, _)| **it != full && it.ends_with(&ending));
        for (other, its_name) in namesakes {
            name.clone_from(&full);
            let before = std::mem::replace(its_name, other.clone());
            let (site, omissions) =
                (self.sites.members.remove(&before), self.omissions.remove(&before));
            self.sites.members.extend(site.map(|it| (other.clone(), it)));
            self.omissions.extend(omissions.map(|it| (other.clone(), it)));
        }
        self.full_names.insert(full, name.clone());
        name
    }

    /// The settings that a choice leads to. The choice's files are not read here: see [`Self::load`].
    pub fn resolve(&self, choice: &ConfigChoice) -> Result<SiteSettings, ConfigError> {
        let wanted = choice.site.as_ref().map(|(name, origin)| {
            (self.full_names.get(name).unwrap_or(name).clone(), origin.clone())
        });
        let site = self.sites.pick("site", wanted.as_ref())?;
        let site = site.ok_or_else(|| ValueOrigin::BuiltIn.error("no site is defined"))?;
        if let Some(refusal) = self.omissions.get(&site.name).and_then(|it| it.refusal.clone()) {
            return Err(refusal);
        }
        let mut variants = BTreeMap::new();
        for group in VariantGroup::ALL {
            let kind = format!("{} variant", group.name());
            let picked = self.group(&site.name, group).pick(&kind, choice.variants.get(&group))?;
            variants.extend(picked.map(|picked| (group, picked)));
        }
        SiteSettings::new(site, variants)
    }

    fn group(&self, site: &str, group: VariantGroup) -> Alternatives {
        if group != VariantGroup::Access {
            return self.groups.get(&group).cloned().unwrap_or_default();
        }
        let schemas = self.sites.get(site).and_then(|site| site.at(&["access", "schemas"]));
        let members = schemas.into_iter().flat_map(JsonNode::members);
        Alternatives { members: members.map(|(name, it)| (name.into(), (0, it.clone()))).collect() }
    }

    /// The names of the sites.
    pub fn sites(&self) -> impl Iterator<Item = &str> {
        self.sites.names()
    }

    /// The variants that a site can have in a group.
    pub fn variants(&self, site: &str, group: VariantGroup) -> Vec<String> {
        self.group(site, group).names().map(String::from).collect()
    }

    /// The documents that were read from disk, the lowest precedence first.
    pub fn documents(&self) -> impl Iterator<Item = &ConfigDocument> {
        self.layers.iter().skip(1).flatten()
    }

    /// Warnings about what is allowed but probably not meant.
    pub fn warnings(&self) -> Vec<String> {
        let closed =
            self.closed.iter().map(|it| format!("{}: skipped: permission denied", it.display()));
        let mut warnings: Vec<_> = closed.collect();
        for (site, Omissions { keys, refusal }) in &self.omissions {
            let origin = self.sites.get(site).map(|node| &node.origin).filter(|_| !keys.is_empty());
            let without_effect = |origin| {
                format!("{origin}: these keys of {site} have no effect here: {}", keys.join(", "))
            };
            warnings.extend(
                refusal.as_ref().map(ConfigError::to_string).or(origin.map(without_effect)),
            );
        }
        for site in self.sites.names() {
            let options = self.sites.get(site).and_then(|it| it.at(&["bootstrap", "options"]));
            let Some(options) = options else { continue };
            let schemas = self.group(site, VariantGroup::Access);
            let groups = || self.groups.values().chain([&schemas]);
            let unused =
                options.members().filter(|(name, _)| groups().all(|it| it.get(name).is_none()));
            warnings.extend(unused.map(|(name, option)| {
                format!("{}: no variant is called {name:?}, so this never applies", option.origin)
            }));
        }
        warnings
    }
}

/// Tells an agent document from a resource document, by its file name or else by its keys.
fn is_for_agents(path: &str, root: &JsonNode) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let has_a_group =
        || VariantGroup::OF_AGENTS.iter().any(|group| root.get(group.name()).is_some());
    name.starts_with("agent") || (!name.starts_with("resource") && has_a_group())
}

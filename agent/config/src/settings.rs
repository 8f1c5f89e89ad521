//! The settings in force: typed for commands, and listed with their origins for `lockstep config`.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::check::agent_number;
use crate::choice::VariantGroup;
use crate::de::read;
use crate::error::{ConfigError, ValueOrigin};
use crate::expand::expand;
use crate::files::ConfigDocument;
use crate::json::{self, JsonNode};
use crate::keys::{
    AccessKeys, BootstrapKeys, ConfigKeys, EndpointKeys, ResourceKeys, ServiceKeys, SiteKeys,
    TuningKeys,
};

/// The site or variant that was chosen.
#[derive(Clone, Debug)]
pub(crate) struct PickedEntry {
    pub name: String,
    /// The flag, variable or `default` that chose it.
    pub origin: ValueOrigin,
    pub node: JsonNode,
}

/// One line of the listing.
#[derive(Clone, Debug)]
pub struct ListedSetting {
    /// The section and name, without the site or variant: `tuning.timeslice_ms`.
    /// The keys `site`, `access`, `config`, `tuning` and `layout` hold the names that were chosen.
    pub key: String,
    /// `Null` if no document sets the key and it has no built-in value.
    pub value: Value,
    /// Where the value came from.
    pub origin: ValueOrigin,
}

/// One site, with one variant of each group.
#[derive(Clone, Debug)]
pub struct SiteSettings {
    /// The site's `resource` section.
    pub resource: ResourceKeys,
    /// The site's `access` section.
    pub access: AccessKeys,
    /// The chosen variant of the site's `access.schemas`.
    pub endpoints: EndpointKeys,
    /// The site's `bootstrap` section.
    pub bootstrap: BootstrapKeys,
    /// The site's `service` section.
    pub service: ServiceKeys,
    /// The chosen variant of `config`.
    pub config: ConfigKeys,
    /// The chosen variant of `tuning`.
    pub tuning: TuningKeys,
    site: PickedEntry,
    variants: BTreeMap<VariantGroup, PickedEntry>,
}

impl SiteSettings {
    pub(crate) fn new(
        site: PickedEntry,
        variants: BTreeMap<VariantGroup, PickedEntry>,
    ) -> Result<Self, ConfigError> {
        fn keys<T: DeserializeOwned + Default>(
            picked: Option<&PickedEntry>,
        ) -> Result<T, ConfigError> {
            picked.map_or_else(|| Ok(T::default()), |picked| read(&picked.name, &picked.node))
        }
        let SiteKeys { resource, access, bootstrap, service } = keys(Some(&site))?;
        let endpoints = keys(variants.get(&VariantGroup::Access))?;
        let config = keys(variants.get(&VariantGroup::Config))?;
        let tuning = keys(variants.get(&VariantGroup::Tuning))?;
        Ok(Self { resource, access, endpoints, bootstrap, service, config, tuning, site, variants })
    }

    /// The site's name.
    pub fn site(&self) -> &str {
        &self.site.name
    }

    /// The name of a group's chosen variant. A site need not have any `access` variants.
    pub fn variant(&self, group: VariantGroup) -> Option<&str> {
        self.variants.get(&group).map(|picked| &*picked.name)
    }

    /// `bootstrap.default_sandbox_base`, expanded on this machine.
    pub fn sandbox_base(&self) -> Result<Option<String>, ConfigError> {
        self.get("bootstrap.default_sandbox_base").expanded()
    }

    /// `config.task_launch_method`, expanded on this machine.
    pub fn task_launch_method(&self) -> Result<Option<String>, ConfigError> {
        self.get("config.task_launch_method").expanded()
    }

    /// The shell commands that prepare a pilot: the site's, then those for the chosen variants.
    pub fn bootstrap_commands(&self) -> Vec<&str> {
        let options =
            self.variant_names().into_iter().filter_map(|name| self.bootstrap.options.get(name));
        let later = options.flat_map(|option| &option.pre_bootstrap_2);
        self.bootstrap.pre_bootstrap_0.iter().chain(later).map(String::as_str).collect()
    }

    /// For each node of an allocation that the layout mentions, from 0, whether jobs may use it.
    pub fn shared_nodes(&self) -> BTreeMap<usize, bool> {
        let mut nodes = BTreeMap::new();
        for (name, agent) in
            self.written(VariantGroup::Layout).into_iter().flat_map(JsonNode::members)
        {
            if let Some(number) = agent_number(name).filter(|_| !leaves(name, agent).is_empty()) {
                let shared = agent.get("shared").and_then(|shared| shared.value()?.as_bool());
                nodes.insert(number, shared.unwrap_or(true));
            }
        }
        nodes
    }

    /// A resource and an agent document whose defaults are these settings, except for `service`.
    /// A pilot takes them along, since its nodes may not see the files that were read.
    pub fn frozen(&self) -> [ConfigDocument; 2] {
        let alone = |name: &str, content: Value| json!({"default": name, name: content});
        let sections = self.site.node.members().filter(|&(section, _)| section != "service");
        let resource =
            alone(self.site(), sections.map(|(key, node)| (key, node.to_json())).collect());
        let agent = (self.variants.iter().filter(|(group, _)| **group != VariantGroup::Access))
            .map(|(group, picked)| (group.name(), alone(&picked.name, picked.node.to_json())))
            .collect();
        [("resource.json", resource), ("agent.json", agent)].map(|(name, json)| ConfigDocument {
            name: name.into(),
            bytes: json.to_string().into(),
        })
    }

    /// Every setting, set or not, section by section.
    pub fn listing(&self) -> Vec<ListedSetting> {
        let site = &self.site.node;
        let chosen = self.variants.iter().map(|(group, picked)| (group.name(), picked));
        let mut all = Vec::new();
        for (key, PickedEntry { name, origin, .. }) in
            [("site", &self.site)].into_iter().chain(chosen)
        {
            all.push(ListedSetting { key: key.into(), value: json!(name), origin: origin.clone() });
        }
        all.extend(section("resource", &self.resource, site.get("resource")));
        all.extend(section("access", &self.access, site.get("access")));
        all.extend(section("access", &self.endpoints, self.written(VariantGroup::Access)));
        all.extend(section("bootstrap", &self.bootstrap, site.get("bootstrap")));
        for name in self.variant_names() {
            if let Some(option) = site.at(&["bootstrap", "options", name]) {
                all.extend(leaves(&format!("bootstrap.options.{name}"), option));
            }
        }
        all.extend(section("service", &self.service, site.get("service")));
        all.extend(section("config", &self.config, self.written(VariantGroup::Config)));
        all.extend(section("tuning", &self.tuning, self.written(VariantGroup::Tuning)));
        if let Some(layout) = self.written(VariantGroup::Layout) {
            all.extend(leaves("layout", layout));
        }
        all
    }

    /// The listing's line for a key that every site has.
    pub(crate) fn get(&self, key: &str) -> ListedSetting {
        let setting = self.listing().into_iter().find(|setting| setting.key == key);
        setting.expect("the key is a field of one of the sections")
    }

    /// The chosen variant of a group, as its document has it.
    fn written(&self, group: VariantGroup) -> Option<&JsonNode> {
        self.variants.get(&group).map(|picked| &picked.node)
    }

    /// The chosen variants' names, each once, in the order of the groups.
    fn variant_names(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for PickedEntry { name, .. } in self.variants.values() {
            if !names.contains(&name.as_str()) {
                names.push(name);
            }
        }
        names
    }
}

impl ListedSetting {
    /// The value as a path, with its variables expanded on this machine.
    pub(crate) fn expanded(&self) -> Result<Option<String>, ConfigError> {
        let path = self.value.as_str().map(expand).transpose();
        path.map_err(|cause| self.origin.error(format!("{}: {cause}", self.key)))
    }
}

/// A setting for each field of `keys`, with the origin that it has in `written`.
fn section(name: &str, keys: &impl Serialize, written: Option<&JsonNode>) -> Vec<ListedSetting> {
    // By way of text, because `serde_json::Value` would sort the fields.
    let text = serde_json::to_vec(keys).expect("the keys are plain data");
    let fields = json::parse(name, &text).expect("serde_json writes valid JSON");
    let setting = |(field, node): (&str, &JsonNode)| {
        let (key, value) = (format!("{name}.{field}"), node.to_json());
        match written.and_then(|written| written.get(field)) {
            Some(written) => ListedSetting { key, value, origin: written.origin.clone() },
            None if value == json!([]) => {
                ListedSetting { key, value: Value::Null, origin: ValueOrigin::BuiltIn }
            }
            None => ListedSetting { key, value, origin: ValueOrigin::BuiltIn },
        }
    };
    fields.members().map(setting).collect()
}

/// A setting for each value at or below `key`, as it was written.
fn leaves(key: &str, node: &JsonNode) -> Vec<ListedSetting> {
    match node.value() {
        Some(value) => {
            vec![ListedSetting {
                key: key.into(),
                value: value.clone(),
                origin: node.origin.clone(),
            }]
        }
        None => {
            node.members().flat_map(|(name, it)| leaves(&format!("{key}.{name}"), it)).collect()
        }
    }
}

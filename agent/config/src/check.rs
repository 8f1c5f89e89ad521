//! The checks that one struct cannot make: groups of variants, and keys that must agree.

use std::collections::BTreeMap;

use serde::de::{DeserializeOwned, IgnoredAny};

use crate::choice::VariantGroup;
use crate::de::read;
use crate::error::{ConfigError, unknown};
use crate::json::JsonNode;
use crate::keys::{ConfigKeys, EndpointKeys, FirstAgentKeys, OtherAgentKeys, SiteKeys, TuningKeys};
use crate::values::{PlainName, label};

/// Checks one site, and that its parts agree.
pub(crate) fn site(name: &str, site: &JsonNode) -> Result<(), ConfigError> {
    let lrms = read::<SiteKeys>(name, site)?.resource.lrms;
    for (variant, option) in
        site.at(&["bootstrap", "options"]).into_iter().flat_map(JsonNode::members)
    {
        let verdict = if variant == "default" {
            Err("there is no default here".into())
        } else {
            label(variant)
        };
        verdict
            .map_err(|cause| option.origin.error(format!("{name}.bootstrap.options: {cause}")))?;
    }
    let Some(schemas) = site.at(&["access", "schemas"]) else { return Ok(()) };
    let path = format!("{name}.access.schemas");
    group(VariantGroup::Access, &path, schemas)?;
    let default = schemas.get("default").ok_or_else(|| {
        schemas.origin.error("schemas needs a \"default\", which names one of its variants")
    })?;
    let variants = || schemas.members().filter(|&(name, _)| name != "default");
    names_one_of("variant", default, || variants().map(|(name, _)| name))?;

    for (_, variant) in variants() {
        let manager = read::<EndpointKeys>(&path, variant)?.job_manager_endpoint;
        if let Some((lrms, manager)) = lrms.zip(manager.map(|url| url.target.lrms))
            && manager != lrms
        {
            let url = variant.get("job_manager_endpoint").unwrap_or(variant);
            return Err(url
                .origin
                .error(format!("the endpoint is for {manager}, but lrms is {lrms}")));
        }
    }
    Ok(())
}

/// Checks every variant of a group, but not that its `default` names one: a later file may add it.
pub(crate) fn group(
    group: VariantGroup,
    path: &str,
    variants: &JsonNode,
) -> Result<(), ConfigError> {
    holds::<BTreeMap<String, IgnoredAny>>(path, variants)?;
    for (name, variant) in variants.members() {
        label(name).map_err(|cause| variant.origin.error(format!("{path}: {cause}")))?;
        let path = format!("{path}.{name}");
        match group {
            _ if name == "default" => holds::<PlainName>(&path, variant),
            VariantGroup::Access => holds::<EndpointKeys>(&path, variant),
            VariantGroup::Config => holds::<ConfigKeys>(&path, variant),
            VariantGroup::Tuning => holds::<TuningKeys>(&path, variant),
            VariantGroup::Layout => layout(&path, variant),
        }?;
    }
    Ok(())
}

fn layout(path: &str, agents: &JsonNode) -> Result<(), ConfigError> {
    holds::<BTreeMap<String, IgnoredAny>>(path, agents)?;
    for (name, agent) in agents.members() {
        match agent_number(name) {
            Some(0) => holds::<FirstAgentKeys>(&format!("{path}.{name}"), agent)?,
            Some(_) => holds::<OtherAgentKeys>(&format!("{path}.{name}"), agent)?,
            None => {
                let cause = unknown("key", name, ["agent_0", "agent_1", "..."].into_iter());
                return Err(agent.origin.error(format!("{path}: {cause}")));
            }
        }
    }
    Ok(())
}

/// The `N` of `agent_N`.
pub(crate) fn agent_number(name: &str) -> Option<usize> {
    let number = name.strip_prefix("agent_")?;
    number.parse::<u16>().ok().filter(|parsed| parsed.to_string() == number).map(usize::from)
}

/// Checks that the key at `path` holds a `T`.
pub(crate) fn holds<T: DeserializeOwned>(path: &str, node: &JsonNode) -> Result<(), ConfigError> {
    read::<T>(path, node)?;
    Ok(())
}

/// Checks that a `default` is one of `names`.
pub(crate) fn names_one_of<'a, I: Iterator<Item = &'a str>>(
    kind: &str,
    default: &JsonNode,
    names: impl Fn() -> I,
) -> Result<(), ConfigError> {
    let name = default.text().unwrap_or_default();
    if names().any(|known| known == name) {
        return Ok(());
    }
    Err(default.origin.error(format!("\"default\" names an {}", unknown(kind, name, names()))))
}

//! Sites in the flat layout of the `resource_*.json` files that RADICAL-Pilot ships. Pure.
//!
//! These files are written for another program. So a key with no meaning here is skipped with a
//! warning, and a site that we cannot serve is refused only when it is chosen. The keys are those
//! of `ResourceConfig` in RADICAL-Pilot's `resource_config.py`.

use serde_json::{Value, json};

use crate::endpoint::{FileSystem, JobManager, Lrms};
use crate::error::{ConfigError, unknown};
use crate::expand::pieces;
use crate::json::{JsonContent, JsonNode};
use crate::values::label;

/// The keys whose values need no translation, each with its place in our layout.
const MOVED: [(&str, [&str; 2]); 5] = [
    ("description", ["resource", "description"]),
    ("cores_per_node", ["resource", "cores_per_node"]),
    ("gpus_per_node", ["resource", "gpus_per_node"]),
    ("default_queue", ["access", "default_queue"]),
    ("mandatory_args", ["access", "mandatory_args"]),
];

const TRANSLATED: [&str; 6] = [
    "resource_manager",
    "default_schema",
    "schemas",
    "default_remote_workdir",
    "pre_bootstrap_0",
    "pre_bootstrap_1",
];

#[rustfmt::skip]
const WITHOUT_EFFECT: [&str; 29] = [
    "agent_config", "agent_scheduler", "agent_spawner", "fake_resources", "forward_tunnel_endpoint",
    "label", "launch_methods", "lfs_path_per_node", "lfs_size_per_node", "mem_per_node",
    "n_partitions", "network_interface", "new_session_per_task", "notes", "numa_domain_map",
    "python_dist", "python_interpreter", "raptor", "rp_version", "scattered",
    "system_architecture", "task_post_exec", "task_post_launch", "task_pre_exec",
    "task_pre_launch", "task_tmp", "virtenv", "virtenv_mode", "job_manager_hop",
];

/// What a translation left out.
#[derive(Clone, Debug, Default)]
pub(crate) struct Omissions {
    /// The keys that have no effect.
    pub keys: Vec<String>,
    /// Why the site cannot be chosen, if so.
    pub refusal: Option<ConfigError>,
}

fn known_keys() -> impl Iterator<Item = &'static str> {
    MOVED.into_iter().map(|(key, _)| key).chain(TRANSLATED).chain(WITHOUT_EFFECT)
}

/// Whether a site has keys of the flat layout, and no section of ours.
pub(crate) fn is_flat(site: &JsonNode) -> bool {
    known_keys().any(|key| site.get(key).is_some())
        && ["resource", "access", "bootstrap", "service"]
            .iter()
            .all(|section| site.get(section).is_none())
}

/// RADICAL-Pilot's own name for a site: `tacc.frontera` for `frontera` in `resource_tacc.json`.
pub(crate) fn full_name(path: &str, site: &str) -> Option<String> {
    let group = path.rsplit('/').next()?.strip_prefix("resource_")?.strip_suffix(".json")?;
    Some(format!("{group}.{site}")).filter(|name| label(name).is_ok())
}

/// Translates a site into our layout, keeping each value's line. The result is not yet checked.
pub(crate) fn translate(name: &str, flat: &JsonNode) -> Result<(JsonNode, Omissions), ConfigError> {
    let mut site = Translation {
        name,
        node: JsonNode::empty_object(&flat.origin),
        omissions: Omissions::default(),
    };
    // RADICAL-Pilot writes an empty value for one that is not set.
    let is_set = |node: &&JsonNode| {
        ![json!(null), json!(""), json!(0), json!([]), json!({})].contains(&node.to_json())
    };
    let get = |key| flat.get(key).filter(is_set);
    for (key, node) in flat.members() {
        if !known_keys().any(|known| known == key) {
            return Err(node
                .origin
                .error(format!("{name}: {}", unknown("key", key, known_keys()))));
        } else if WITHOUT_EFFECT.contains(&key) && is_set(&node) {
            site.omissions.keys.push(key.into());
        }
    }
    for (key, place) in MOVED {
        if let Some(node) = get(key) {
            insert(&mut site.node, &place, node.clone());
        }
    }
    let lrms = get("resource_manager").and_then(|node| site.set_lrms(node));
    if let Some(schemas) = get("schemas") {
        site.set_schemas(schemas, get("default_schema"), lrms);
    }
    if let Some(directory) = get("default_remote_workdir") {
        site.set_sandbox(directory);
    }
    site.set_commands(["pre_bootstrap_0", "pre_bootstrap_1"].map(get).into_iter().flatten());
    Ok((site.node, site.omissions))
}

struct Translation<'a> {
    name: &'a str,
    node: JsonNode,
    omissions: Omissions,
}

impl Translation<'_> {
    fn refuse(&mut self, node: &JsonNode, cause: &str) {
        let error = node.origin.error(format!("the site {} cannot be used: {cause}", self.name));
        self.omissions.refusal.get_or_insert(error);
    }

    fn set_lrms(&mut self, manager: &JsonNode) -> Option<Lrms> {
        let lrms = match &*manager.text().unwrap_or_default().to_ascii_lowercase() {
            "fork" => Lrms::Fork,
            "slurm" => Lrms::Slurm,
            "pbspro" | "torque" => Lrms::Pbs,
            _ => {
                let known = "FORK, SLURM, PBSPRO or TORQUE";
                self.refuse(manager, &format!("its manager is {}, not {known}", manager.to_json()));
                return None;
            }
        };
        insert(
            &mut self.node,
            &["resource", "lrms"],
            JsonNode::plain(&manager.origin, json!(lrms)),
        );
        Some(lrms)
    }

    fn set_schemas(&mut self, schemas: &JsonNode, default: Option<&JsonNode>, lrms: Option<Lrms>) {
        let mut usable = JsonNode::empty_object(&schemas.origin);
        for (name, schema) in schemas.members() {
            // A schema can be just the name of another.
            let schema = schema.text().and_then(|other| schemas.get(other)).unwrap_or(schema);
            match endpoints(schema, lrms) {
                Some(endpoints) => insert(&mut usable, &[name], endpoints),
                None => self.omissions.keys.push(format!("schemas.{name}")),
            }
        }
        let first =
            schemas.members().next().map(|(name, it)| JsonNode::plain(&it.origin, name.into()));
        let Some(default) = default.cloned().or(first) else {
            return insert(&mut self.node, &["access", "schemas"], schemas.clone());
        };
        let name = default.text().unwrap_or_default();
        if schemas.get(name).is_some() && usable.get(name).is_none() {
            let cause = format!("its default schema {name:?} is not local, or Slurm through ssh");
            return self.refuse(&default, &cause);
        }
        insert(&mut usable, &["default"], default);
        insert(&mut self.node, &["access", "schemas"], usable);
    }

    /// A directory is left out if it has a Python placeholder, such as `%(pd.project)s`, or shell syntax.
    fn set_sandbox(&mut self, directory: &JsonNode) {
        if directory.text().is_some_and(|path| path.contains("%(") || pieces(path).is_err()) {
            self.omissions.keys.push("default_remote_workdir".into());
        } else {
            insert(&mut self.node, &["bootstrap", "default_sandbox_base"], directory.clone());
        }
    }

    /// Joins RADICAL-Pilot's two bootstrap stages into our one.
    fn set_commands<'n>(&mut self, stages: impl Iterator<Item = &'n JsonNode>) {
        let (mut commands, mut origin) = (Vec::new(), None);
        for stage in stages {
            origin.get_or_insert(&stage.origin);
            match stage.to_json() {
                Value::Array(more) => commands.extend(more),
                command => commands.push(command),
            }
        }
        if let Some(origin) = origin {
            let place = ["bootstrap", "pre_bootstrap_0"];
            insert(&mut self.node, &place, JsonNode::plain(origin, commands.into()));
        }
    }
}

/// Translates one access schema. `None` if it needs a transport that we lack, such as `gsissh`.
fn endpoints(schema: &JsonNode, lrms: Option<Lrms>) -> Option<JsonNode> {
    let mut endpoints = JsonNode::empty_object(&schema.origin);
    for (key, node) in schema.members().filter(|&(key, _)| !WITHOUT_EFFECT.contains(&key)) {
        let url = node.text().unwrap_or_default();
        // Without a transport in its scheme, a URL means this machine, whichever host it names.
        let url = match (key, url.split_once("://").map(|(scheme, _)| scheme)) {
            // These mean "start inside an allocation", which our pilot detects with no endpoint.
            ("job_manager_endpoint", Some("fork" | "pbspro" | "torque"))
                if lrms != Some(Lrms::Fork) =>
            {
                continue;
            }
            ("job_manager_endpoint", Some("fork")) => "fork://localhost/",
            ("job_manager_endpoint", Some("slurm")) => "slurm://localhost/",
            ("job_manager_endpoint", Some(_)) => url.parse::<JobManager>().ok().and(Some(url))?,
            ("filesystem_endpoint", Some("file")) => "file:///",
            ("filesystem_endpoint", Some(_)) => url.parse::<FileSystem>().ok().and(Some(url))?,
            // A wrong key or URL is kept, for the site's check to report.
            _ => url,
        };
        insert(&mut endpoints, &[key], JsonNode::plain(&node.origin, url.into()));
    }
    Some(endpoints)
}

/// Puts a value below an object, and makes the objects on the way.
fn insert(parent: &mut JsonNode, path: &[&str], node: JsonNode) {
    let (JsonContent::Object(members), [key, rest @ ..]) = (&mut parent.content, path) else {
        *parent = node;
        return;
    };
    let place = members.iter().position(|(name, _)| name == key).unwrap_or(members.len());
    if place == members.len() {
        members.push((key.to_string(), JsonNode::empty_object(&node.origin)));
    }
    insert(&mut members[place].1, rest, node);
}

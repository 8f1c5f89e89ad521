//! `topology.yaml`: a list of named topologies, of which one is used.

mod document;

use lockstep_text::{self as text, InputError, quote};

use self::document::YamlValue;
use super::build::{Below, SourceLine, TopologyDraft};
use super::graph::TopologyKind;

/// Whether text is YAML. No line of `topology.conf` starts like this.
pub(super) fn is_yaml(text: &str) -> bool {
    let first = text::lines(text).map(|(_, line)| line).find(|line| !line.starts_with('#'));
    first.is_some_and(|line| line.starts_with(['-', '[', '%']) || line.starts_with("topology:"))
}

/// Reads the topology called `wanted`; else the first that is the cluster's default; else the first.
pub(super) fn parse(text: &str, wanted: Option<&str>) -> Result<TopologyDraft, InputError> {
    let document = document::parse(text)?;
    let entries =
        document.list()?.iter().map(NamedTopology::read).collect::<Result<Vec<_>, _>>()?;
    let chosen = match wanted {
        Some(wanted) => entries.iter().find(|entry| entry.name == wanted).ok_or_else(|| {
            let names: Vec<String> = entries.iter().map(|entry| quote(entry.name)).collect();
            format!("no topology is called {}: there are {}", quote(wanted), names.join(", "))
        }),
        None => (entries.iter().find(|entry| entry.is_default).or(entries.first()))
            .ok_or_else(|| "no topology is defined".to_owned()),
    };
    chosen.map_err(InputError::new)?.draft()
}

struct NamedTopology<'a> {
    name: &'a str,
    is_default: bool,
    kind: TopologyKind,
    body: &'a YamlValue,
}

impl<'a> NamedTopology<'a> {
    fn read(entry: &'a YamlValue) -> Result<Self, InputError> {
        let [name, default, _, bodies @ ..] = entry.fields([
            "topology",
            "cluster_default",
            "enable_one_node_select",
            "tree",
            "block",
            "ring",
            "torus3d",
            "flat",
        ])?;
        let name = entry.needs("topology", name)?.text()?;
        let is_default = default.map(YamlValue::flag).transpose()?.unwrap_or(false);
        let kinds = [
            TopologyKind::Tree,
            TopologyKind::Block,
            TopologyKind::Ring,
            TopologyKind::Torus3d,
            TopologyKind::Flat,
        ];
        let mut given = (kinds.into_iter().zip(bodies))
            .filter_map(|(kind, body)| Some((kind, body?)))
            .filter(|(_, body)| body.flag() != Ok(false));
        match (given.next(), given.next()) {
            (Some((kind, body)), None) => Ok(Self { name, is_default, kind, body }),
            _ => Err(entry.error(format!(
                "{} needs exactly one of tree, block, ring, torus3d and flat",
                quote(name)
            ))),
        }
    }

    fn draft(&self) -> Result<TopologyDraft, InputError> {
        let (mut draft, body) = (TopologyDraft::default(), self.body);
        draft.declare(self.kind, &origin(body))?;
        match self.kind {
            TopologyKind::Tree => {
                let [switches] = body.fields(["switches"])?;
                for switch in body.needs("switches", switches)?.list()? {
                    add_switch(&mut draft, switch)?;
                }
            }
            TopologyKind::Block => {
                let [blocks, sizes] = body.fields(["blocks", "block_sizes"])?;
                add_leaves(&mut draft, "block", body.needs("blocks", blocks)?)?;
                if let Some(sizes) = sizes {
                    draft.set_block_sizes(&sizes.hostlist()?, &origin(sizes))?;
                }
            }
            TopologyKind::Ring => {
                let [rings] = body.fields(["rings"])?;
                add_leaves(&mut draft, "ring", body.needs("rings", rings)?)?;
            }
            TopologyKind::Torus3d => {
                let [toruses] = body.fields(["toruses"])?;
                for torus in body.needs("toruses", toruses)?.list()? {
                    add_torus(&mut draft, torus)?;
                }
            }
            TopologyKind::Flat => {}
        }
        Ok(draft)
    }
}

fn add_switch(draft: &mut TopologyDraft, switch: &YamlValue) -> Result<(), InputError> {
    let [name, nodes, children] = switch.fields(["switch", "nodes", "children"])?;
    let name = switch.needs("switch", name)?.text()?;
    match (nodes, children) {
        (Some(nodes), None) => draft.add(name, Below::Nodes(&nodes.hostlist()?), origin(nodes)),
        (None, Some(list)) => draft.add(name, Below::Switches(&list.hostlist()?), origin(list)),
        _ => Err(switch.error(format!("{} needs exactly one of nodes and children", quote(name)))),
    }
}

fn add_leaves(draft: &mut TopologyDraft, key: &str, leaves: &YamlValue) -> Result<(), InputError> {
    leaves.list()?.iter().try_for_each(|leaf| {
        let [name, nodes] = leaf.fields([key, "nodes"])?;
        let list = nodes.map(YamlValue::hostlist).transpose()?.unwrap_or_default();
        draft.add(
            leaf.needs(key, name)?.text()?,
            Below::Nodes(&list),
            origin(nodes.unwrap_or(leaf)),
        )
    })
}

fn add_torus(draft: &mut TopologyDraft, torus: &YamlValue) -> Result<(), InputError> {
    let [name, nodes, regions, ..] =
        torus.fields(["name", "nodes", "regions", "dims", "placements"])?;
    let mut lists = Vec::from_iter(nodes.map(YamlValue::hostlist).transpose()?);
    for region in regions.map(YamlValue::list).transpose()?.unwrap_or_default() {
        let [nodes, ..] = region.fields(["nodes", "anchor", "dims"])?;
        lists.push(region.needs("nodes", nodes)?.hostlist()?);
    }
    draft.add(torus.needs("name", name)?.text()?, Below::Nodes(&lists.join(",")), origin(torus))
}

fn origin(value: &YamlValue) -> SourceLine {
    SourceLine { file: None, line: value.line }
}

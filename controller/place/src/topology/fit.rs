//! Fits a topology to the nodes that a cluster really has.

use super::graph::{Switch, SwitchId, Topology, TopologyKind};
use crate::hostlist::{compress, natural_order};

impl Topology {
    /// One leaf that holds all of `nodes`.
    pub fn flat<S: AsRef<str>>(nodes: impl IntoIterator<Item = S>) -> Self {
        let mut flat = Self::empty(TopologyKind::Flat, Vec::new(), Vec::new());
        let leaf = flat.add_lone_leaf("all");
        for name in sorted(nodes) {
            flat.add_node(name, leaf);
        }
        flat
    }

    /// The same switches with exactly `nodes`. A node of the file that is not in `nodes` is
    /// dropped. Nodes that the file does not list share an extra, disconnected leaf.
    pub fn fitted_to<S: AsRef<str>>(&self, nodes: impl IntoIterator<Item = S>) -> Self {
        if self.kind == TopologyKind::Flat {
            return Self::flat(nodes);
        }
        let bare = |switch: &Switch| Switch { nodes: Vec::new(), ..switch.clone() };
        let switches = self.switches.iter().map(bare).collect();
        let mut fitted = Self::empty(self.kind, switches, self.warnings.clone());
        fitted.multi_leaf_nodes = self.multi_leaf_nodes;
        let mut lone = None;
        for name in sorted(nodes) {
            let leaf = match self.node(&name) {
                Some(node) => self.leaf_of(node),
                None => *lone.get_or_insert_with(|| fitted.add_lone_leaf("(unlisted)")),
            };
            fitted.add_node(name, leaf);
        }
        let warn = |from: &Self, to: &Self, what: &str| {
            let missing = compress(from.names.iter().filter(|name| to.node(name).is_none()));
            (!missing.is_empty()).then(|| format!("{what}: {missing}"))
        };
        let absent = warn(self, &fitted, "listed, but not in the cluster, and so ignored");
        let unlisted =
            warn(&fitted, self, "in the cluster, but on no leaf, and so put on a separate leaf");
        fitted.warnings.extend(absent.into_iter().chain(unlisted));
        fitted
    }

    fn add_lone_leaf(&mut self, name: &str) -> SwitchId {
        let id = SwitchId(self.switches.len() as u32);
        let leaf = Switch::unlinked(name.to_owned(), Vec::new());
        self.switches.push(Switch {
            leaves: vec![id],
            ancestors: vec![(0, id)],
            implied: true,
            ..leaf
        });
        id
    }
}

fn sorted<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> Vec<String> {
    let mut names: Vec<String> = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
    names.sort_by(|a, b| natural_order(a, b));
    names.dedup();
    names
}

//! A network as a tree, which is how both the text and the picture show it.

use std::collections::{HashMap, HashSet};

use lockstep_place::hostlist::compress;
use lockstep_place::{NodeId, SwitchId, Topology};
use lockstep_text::table::{Cell, Column, Table};
use lockstep_text::terminal::{BOLD, DIM, PLAIN};

/// One switch, or several with the same children, such as the spines of a fat tree.
pub struct Outline<'t> {
    /// The switches' names, as a host list.
    pub name: String,
    /// The number of nodes beneath the switch.
    pub size: usize,
    /// A leaf's nodes.
    pub nodes: &'t [NodeId],
    pub children: Vec<Self>,
    /// The switch's children that are shown under another parent, as a host list.
    elsewhere: String,
}

impl<'t> Outline<'t> {
    /// The outlines of all the switches that have none above them.
    pub fn roots(topology: &'t Topology) -> Vec<Self> {
        let roots = topology.switches().filter(|(_, switch)| switch.parents.is_empty());
        Self::of(topology, &roots.map(|(id, _)| id).collect::<Vec<_>>(), &mut HashSet::new())
    }

    fn of(
        topology: &'t Topology,
        siblings: &[SwitchId],
        shown: &mut HashSet<SwitchId>,
    ) -> Vec<Self> {
        shown.extend(siblings);
        let (mut groups, mut places) = (Vec::<Vec<SwitchId>>::new(), HashMap::new());
        for &id in siblings {
            let children = &topology.switch(id).children;
            let place =
                *places.entry((children, children.is_empty().then_some(id))).or_insert_with(|| {
                    groups.push(Vec::new());
                    groups.len() - 1
                });
            groups[place].push(id);
        }
        let names = |ids: &[SwitchId]| compress(ids.iter().map(|&id| &topology.switch(id).name));
        let outline = |group: &Vec<SwitchId>| {
            let switch = topology.switch(group[0]);
            let (old, new): (Vec<_>, Vec<_>) =
                switch.children.iter().partition(|id| shown.contains(id));
            Self {
                name: names(group),
                size: switch.leaves.iter().map(|&leaf| topology.switch(leaf).nodes.len()).sum(),
                nodes: &switch.nodes,
                children: Self::of(topology, &new, shown),
                elsewhere: names(&old),
            }
        };
        groups.iter().map(outline).collect()
    }

    pub fn is_leaf(&self) -> bool {
        self.children.is_empty() && self.elsewhere.is_empty()
    }

    /// A leaf's nodes, or the children of another switch that are not shown beneath it.
    pub fn detail(&self, topology: &Topology) -> String {
        match self.elsewhere.as_str() {
            "" => compress(self.nodes.iter().map(|&node| topology.name(node))),
            elsewhere => format!("also above {elsewhere}"),
        }
    }
}

/// Draws the tree as text, with a row for each switch.
pub fn text(topology: &Topology, roots: &[Outline]) -> String {
    let mut rows = Vec::new();
    for root in roots {
        add_rows(root, "", "", &mut rows);
    }
    let digits = roots.iter().map(|root| root.size.to_string().len()).max().unwrap_or(0);
    let row = |(branch, outline): (String, &Outline)| {
        let style = if outline.is_leaf() { PLAIN } else { BOLD };
        let unit = if outline.size == 1 { "node" } else { "nodes" };
        [
            Cell::styled(DIM, branch).and(style, &outline.name),
            Cell::styled(DIM, format!("{:digits$} {unit}", outline.size)),
            outline.detail(topology).into(),
        ]
    };
    // One long list of spines should not push every row to the right.
    let columns = [Column::left("").max_width(40), Column::left(""), Column::left("")];
    Table::new(columns, rows.into_iter().map(row)).indent(2).to_string()
}

fn add_rows<'a>(
    outline: &'a Outline<'a>,
    own_lines: &str,
    lines_below: &str,
    rows: &mut Vec<(String, &'a Outline<'a>)>,
) {
    rows.push((own_lines.to_owned(), outline));
    for (index, child) in outline.children.iter().enumerate() {
        let is_last = index + 1 == outline.children.len();
        let (own, below) = if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        add_rows(child, &format!("{lines_below}{own}"), &format!("{lines_below}{below}"), rows);
    }
}

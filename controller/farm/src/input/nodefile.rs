//! Parses a node file: lines of `NODE slots=N`, or a node's name once for each core. Pure.

use std::collections::HashMap;

use lockstep_text::{InputError, lines, quote};

use crate::process::cpus::CpuIds;

/// The maximum number of cores of one node.
pub const MAX_SLOTS: u32 = 65_536;
/// The maximum number of nodes. The coordinator has a child process for each.
const MAX_NODES: usize = 65_536;

/// A node that a farm may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FarmNode {
    pub name: String,
    /// How many cores to use. `None` takes all the cores that the node's worker may run on.
    pub slots: Option<u32>,
    pub cpus: Option<CpuIds>,
    /// Whether this is the coordinator's own node, whose worker needs no remote shell.
    pub is_here: bool,
}

/// A name that appears once, without `slots`, means the whole node. Names are compared without
/// regard to case.
pub fn parse(text: &str) -> Result<Vec<FarmNode>, InputError> {
    let (mut nodes, mut places) = (Vec::<FarmNode>::new(), HashMap::new());
    for (line, text) in lines(text) {
        let problem = |cause: String| InputError::at(line, cause);
        let Some((name, slots)) = parse_line(text).map_err(problem)? else { continue };
        let place = *places.entry(name.to_ascii_lowercase()).or_insert(nodes.len());
        match nodes.get_mut(place) {
            Some(node) => node.slots = Some(node.slots.unwrap_or(1) + slots.unwrap_or(1)),
            None => nodes.push(FarmNode { name: name.into(), slots, cpus: None, is_here: false }),
        }
        if nodes[place].slots > Some(MAX_SLOTS) {
            return Err(problem(format!("{name} has more than {MAX_SLOTS} slots")));
        } else if nodes.len() > MAX_NODES {
            return Err(problem(format!("the file names more than {MAX_NODES} nodes")));
        }
    }
    Ok(nodes)
}

/// A line's node name and slots. `None` for a comment or an empty line.
fn parse_line(line: &str) -> Result<Option<(&str, Option<u32>)>, String> {
    let line = line.split('#').next().unwrap_or_default().trim_end();
    let (name, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    let is_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    if name.starts_with('-') || !name.chars().all(is_name) {
        return Err(format!("{} is not a node's name: a line is NODE slots=N", quote(name)));
    } else if rest.is_empty() {
        return Ok((!name.is_empty()).then_some((name, None)));
    }
    let pair = rest.split_once('=').filter(|(key, _)| key.trim().eq_ignore_ascii_case("slots"));
    match pair.and_then(|(_, count)| count.trim().parse().ok()) {
        Some(slots @ 1..=MAX_SLOTS) => Ok(Some((name, Some(slots)))),
        _ => Err(format!("expected slots=N, from 1 to {MAX_SLOTS}, not {}", quote(rest.trim()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_are_given_or_counted() {
        let nodes = parse("n1 Slots = 4\r\n# spare\nn2\nn3\n\nN2\n").unwrap();
        let nodes: Vec<_> = nodes.iter().map(|node| (node.name.as_str(), node.slots)).collect();
        assert_eq!(nodes, [("n1", Some(4)), ("n2", Some(2)), ("n3", None)]);
    }

    #[test]
    fn a_bad_line_is_named() {
        let slots = ["n2 slots=0", "n2 slots=many", "n2 slots=1 2", "n1 slots=65536"];
        for bad in slots.into_iter().chain(["-oProxyCommand=x", "n2;id", "n2 n3"]) {
            assert_eq!(parse(&format!("n1\n{bad}")).unwrap_err().line, Some(2), "{bad}");
        }
    }
}

//! The rules by which ranks are mapped and bound, as Open MPI's `--map-by` and `--bind-to` give them.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A level of a host's hardware hierarchy. One socket, say, is a *domain* of the socket level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Level {
    /// The whole host.
    Node,
    /// A board of sockets.
    Board,
    /// A processor package.
    Socket,
    /// A NUMA node.
    Numa,
    /// A core with all its hardware threads.
    Core,
}

/// How ranks are distributed over hosts, and over the domains of a host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MapPolicy {
    /// Fill each host's slots in turn.
    #[default]
    Slot,
    /// One rank to each host in turn.
    Node {
        /// Ranks for each host. This only sets or limits the job's number of ranks.
        per_node: Option<NonZeroU32>,
    },
    /// Hosts by slot; inside a host, one rank to each domain of this level in turn.
    Across(Level),
    /// This many ranks to each domain of this level, as `ppr:COUNT:PART` asks.
    Per(NonZeroU32, Level),
    /// One block of consecutive ranks to each host, with sizes as even as possible.
    Balance,
}

/// A value of `--map-by`: a policy and its modifiers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MapBy {
    /// How ranks are distributed.
    pub policy: MapPolicy,
    /// Cores for each rank, if not one.
    pub cores_per_rank: Option<NonZeroU32>,
    /// Whether a host may have more ranks than slots, and a core more than one rank.
    pub oversubscribe: bool,
    /// Whether the launching machine is left out.
    pub no_local: bool,
}

/// A value of `--bind-to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BindTo {
    /// A rank may run anywhere on its host.
    None,
    /// A rank is bound to the whole domain of this level that holds the cores it was mapped to.
    Each(Level),
}

/// How to map and bind a job's ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MapRules {
    /// The value of `--map-by`.
    pub map_by: MapBy,
    /// The value of `--bind-to`, if it was given.
    pub bind_to: Option<BindTo>,
}

impl MapRules {
    /// The level that ranks are bound to: the chosen one, or the one that the mapping implies.
    pub fn binding(&self) -> Option<Level> {
        match (self.bind_to, self.map_by.policy) {
            (Some(BindTo::None), _) => None,
            (Some(BindTo::Each(level)), _) => Some(level),
            (None, _) if self.map_by.cores_per_rank.is_some() => Some(Level::Core),
            (None, MapPolicy::Per(_, level @ (Level::Socket | Level::Numa | Level::Core))) => {
                Some(level)
            }
            (None, _) => None,
        }
    }
}

fn level(word: &str) -> Option<Level> {
    match word {
        "node" => Some(Level::Node),
        "board" => Some(Level::Board),
        "socket" | "package" => Some(Level::Socket),
        "numa" => Some(Level::Numa),
        "core" => Some(Level::Core),
        _ => None,
    }
}

fn count(word: &str) -> Result<NonZeroU32, String> {
    word.parse().map_err(|_| format!("expected a count from 1, not {word:?}"))
}

impl FromStr for MapBy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const POLICIES: &str = "slot, core, node, socket, numa, board, balance or ppr:COUNT:PART";
        let text = text.to_ascii_lowercase();
        let mut words = text.split([':', ',']).map(str::trim);
        let mut next = || words.next().unwrap_or_default();
        let policy = match next() {
            "" | "slot" | "core" => MapPolicy::Slot,
            "node" => MapPolicy::Node { per_node: None },
            "balance" => MapPolicy::Balance,
            "ppr" => MapPolicy::Per(
                count(next())?,
                level(next()).ok_or("ppr:COUNT: ends with node, board, socket, numa or core")?,
            ),
            other => MapPolicy::Across(level(other).ok_or(format!("expected {POLICIES}"))?),
        };
        let mut map_by = Self { policy, ..Self::default() };
        for word in words {
            match (word, word.split_once('='), &mut map_by.policy) {
                ("oversubscribe", ..) => map_by.oversubscribe = true,
                ("nooversubscribe", ..) => map_by.oversubscribe = false,
                ("nolocal", ..) => map_by.no_local = true,
                (_, Some(("pe", cores)), _) => map_by.cores_per_rank = Some(count(cores)?),
                (_, Some(("ppr", ranks)), MapPolicy::Node { per_node }) => {
                    *per_node = Some(count(ranks)?);
                }
                _ => {
                    return Err(format!(
                        "{word:?} is not a modifier: use PE=CORES, OVERSUBSCRIBE, NOOVERSUBSCRIBE \
                         or NOLOCAL"
                    ));
                }
            }
        }
        Ok(map_by)
    }
}

impl FromStr for BindTo {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = text.trim().to_ascii_lowercase();
        match level(&word) {
            None if word == "none" => Ok(Self::None),
            None | Some(Level::Node) => Err("expected none, core, numa, socket or board".into()),
            Some(level) => Ok(Self::Each(level)),
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Node => "node",
            Self::Board => "board",
            Self::Socket => "socket",
            Self::Numa => "numa",
            Self::Core => "core",
        })
    }
}

impl fmt::Display for MapPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Slot => f.write_str("slot"),
            Self::Node { per_node: None } => f.write_str("node"),
            Self::Node { per_node: Some(ranks) } => write!(f, "node:PPR={ranks}"),
            Self::Across(level) => level.fmt(f),
            Self::Per(ranks, level) => write!(f, "ppr:{ranks}:{level}"),
            Self::Balance => f.write_str("balance"),
        }
    }
}

impl fmt::Display for MapBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.policy.fmt(f)?;
        if let Some(cores) = self.cores_per_rank {
            write!(f, ":PE={cores}")?;
        }
        let flags = [(self.oversubscribe, ":OVERSUBSCRIBE"), (self.no_local, ":NOLOCAL")];
        flags.iter().filter(|(is_set, _)| *is_set).try_for_each(|(_, word)| f.write_str(word))
    }
}

impl fmt::Display for BindTo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Each(level) => level.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_prints_as_it_is_written() {
        for text in ["slot", "node:PPR=2", "numa:PE=4:NOLOCAL", "ppr:2:socket:OVERSUBSCRIBE"] {
            assert_eq!(text.parse::<MapBy>().unwrap().to_string(), text);
        }
        assert_eq!("Package:pe=2,nolocal".parse(), "socket:PE=2:NOLOCAL".parse::<MapBy>());
    }

    #[test]
    fn what_is_not_understood_is_refused() {
        for text in ["l3cache", "ppr", "ppr:0:node", "ppr:2", "slot:span", "slot:PE=0", "slot:"] {
            assert!(text.parse::<MapBy>().is_err(), "{text}");
        }
        for text in ["", "node", "hwthread"] {
            assert!(text.parse::<BindTo>().is_err(), "{text}");
        }
    }
}

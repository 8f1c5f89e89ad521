//! Writes a mapping as the file that a launcher reads. `lockstep_launcher` makes its options.

use std::collections::HashSet;
use std::fmt::Write;

use lockstep_model::{Dialect, RankFile, RankFileFormat};

use super::Level;
use super::error::MapError;
use super::hosts::{Host, is_ipv6};
use super::layout::{HostCore, number_list};
use super::mapping::RankMapping;
use super::rank::MappedRank;

impl RankMapping<'_> {
    /// The rank file for a launcher of this dialect.
    pub fn rank_file(&self, dialect: Dialect) -> Result<RankFile, MapError> {
        let is_bound = self.ranks.iter().any(|rank| rank.cores.is_some());
        let hosts = || joined(self.by_host().map(|(host, ranks)| host.counted(ranks.len())), ",");
        let logins = || self.lines(|host| self.login(host));
        let (text, format) = match dialect {
            Dialect::OpenMpi4 if is_bound => (self.slots(), RankFileFormat::OpenMpi4Slots),
            Dialect::OpenMpi5 if is_bound => {
                (self.slots(), RankFileFormat::OpenMpi5Slots { hosts: hosts() })
            }
            // Open MPI's rank file always binds, so unbound ranks go to its sequential mapper.
            // Given `seq:file=`, version 5 misplaces the ranks of a second program.
            Dialect::OpenMpi5 if self.ranks.iter().all(|rank| rank.program == 0) => {
                (logins(), RankFileFormat::OpenMpi5Sequential { hosts: hosts() })
            }
            Dialect::OpenMpi4 | Dialect::OpenMpi5 => (logins(), RankFileFormat::OpenMpiSequential),
            Dialect::Hydra5 if self.runs().count() != self.by_host().count() => {
                let (text, blocks) = self.machines_and_blocks();
                (text, RankFileFormat::HydraMachines { is_bound, rank_map: Some(blocks) })
            }
            Dialect::Hydra | Dialect::Hydra5 => {
                (self.machines(), RankFileFormat::HydraMachines { is_bound, rank_map: None })
            }
            Dialect::Srun => {
                let cpu_masks = if is_bound { Some(self.masks()?) } else { None };
                (self.lines(|host| host.name.clone()), RankFileFormat::SlurmHosts { cpu_masks })
            }
        };
        Ok(RankFile { text, format })
    }

    /// A warning for each property of the hosts that this dialect's rank file cannot express.
    pub fn rank_file_warnings(&self, dialect: Dialect) -> Vec<String> {
        let host = |has: fn(&Host) -> bool| self.by_host().map(|it| it.0).find(|it| has(it));
        let port = host(|it| it.port.is_some()).filter(|_| dialect != Dialect::Srun);
        let address = host(|it| is_ipv6(&it.name)).filter(|_| dialect.is_hydra());
        let port = port.map(|Host { name, .. }| {
            format!("this file has no place for the port of {name}: set it in ~/.ssh/config")
        });
        let address = address.map(|Host { name, .. }| {
            format!("Hydra cannot read an IPv6 address such as {name}: give the host a name")
        });
        port.into_iter().chain(address).collect()
    }

    /// `[USER@]HOST`. Open MPI 4 does not always know the launching machine as `localhost`.
    fn login(&self, host: &Host) -> String {
        let own_name = self.local_host.as_ref().filter(|_| host.name == "localhost");
        let name = own_name.unwrap_or(&host.name);
        host.user.as_ref().map_or_else(|| name.clone(), |user| format!("{user}@{name}"))
    }

    /// A line for each rank's host.
    fn lines(&self, name: impl Fn(&Host) -> String) -> String {
        self.ranks.iter().map(|rank| name(self.host(rank)) + "\n").collect()
    }

    /// Open MPI's `rank R=HOST slot=PLACE`.
    fn slots(&self) -> String {
        let mut text = String::new();
        for (number, rank) in self.ranks.iter().enumerate() {
            let _ = writeln!(
                text,
                "rank {number}={} slot={}",
                self.login(self.host(rank)),
                self.slot(rank)
            );
        }
        text
    }

    /// A rank's `slot=`: `SOCKET:CORES` if its cores lie in one socket of a whole host, and otherwise
    /// core numbers counted across the host.
    fn slot(&self, rank: &MappedRank) -> String {
        let layout = &self.host(rank).layout;
        let (Some(places), Some(cores)) = (&rank.cores, self.cores(rank)) else {
            return number_list(layout.cores().iter().map(|core| core.index));
        };
        let socket = cores[0].socket;
        if !layout.is_whole() || cores.iter().any(|core| core.socket != socket) {
            return number_list(cores.iter().map(|core| core.index));
        }
        let first = layout.widen(places.clone(), Level::Socket).start as u32;
        format!("{socket}:{}", number_list(cores.iter().map(|core| core.index - first)))
    }

    /// The runs of consecutive ranks on one host.
    fn runs(&self) -> impl Iterator<Item = &[MappedRank]> {
        self.ranks.chunk_by(|a, b| a.host == b.host)
    }

    /// Hydra's file. Ranks share memory only if they come from one line, and Hydra goes round the
    /// file again and again, so a mapping that repeats itself is written only once.
    fn machines(&self) -> String {
        let mut seen = HashSet::new();
        let lap: Vec<_> = self.runs().take_while(|run| seen.insert(run[0].host)).collect();
        let laps = lap.iter().copied().flatten().cycle();
        if !self.ranks.iter().zip(laps).all(|(rank, again)| rank.host == again.host) {
            return self.runs().map(|run| self.machine(run.len(), run)).collect();
        }
        let by_host = self.ranks_by_host();
        lap.iter().map(|run| self.machine(run.len(), &by_host[run[0].host])).collect()
    }

    /// A file with a line for each host, and the blocks of ranks as `-rankmap` takes them.
    fn machines_and_blocks(&self) -> (String, String) {
        let (mut text, mut lines, mut count) = (String::new(), Vec::new(), 0);
        for ranks in self.ranks_by_host() {
            lines.push(count);
            if !ranks.is_empty() {
                text += &self.machine(ranks.len(), &ranks);
                count += 1;
            }
        }
        let blocks = self.runs().map(|run| format!("({},1,{})", lines[run[0].host], run.len()));
        (text, format!("(vector,{})", joined(blocks, ",")))
    }

    fn ranks_by_host(&self) -> Vec<Vec<MappedRank>> {
        let mut by_host = vec![Vec::new(); self.hosts.len()];
        for rank in &self.ranks {
            by_host[rank.host].push(rank.clone());
        }
        by_host
    }

    /// The line `HOST:COUNT` from which all of `ranks` come.
    fn machine(&self, count: usize, ranks: &[MappedRank]) -> String {
        let host = self.host(&ranks[0]);
        let set = |rank| Some(joined(cpus(self.cores(rank)?).map(|cpu| cpu.to_string()), "+"));
        let mut line = host.counted(count);
        if let Some(sets) = ranks.iter().map(set).collect::<Option<Vec<_>>>() {
            let _ = write!(line, " binding=user:{}", sets.join(","));
        }
        line.extend(host.user.iter().flat_map(|user| [" user=", user]));
        line + "\n"
    }

    /// The masks for Slurm's `mask_cpu`, by local rank. Slurm uses the same list on every host.
    fn masks(&self) -> Result<String, MapError> {
        let mut known: Vec<(String, &Host)> = Vec::new();
        for (host, ranks) in self.by_host() {
            let cores = ranks.iter().filter_map(|&rank| self.cores(&self.ranks[rank as usize]));
            for (local, own) in cores.map(mask).enumerate() {
                match known.get(local) {
                    None => known.push((own, host)),
                    Some((usual, _)) if *usual == own => {}
                    Some((_, first)) => {
                        let (first, second) = (first.name.clone(), host.name.clone());
                        return Err(MapError::UnevenBinding { first, second });
                    }
                }
            }
        }
        Ok(joined(known.into_iter().map(|(mask, _)| mask), ","))
    }
}

fn cpus(cores: &[HostCore]) -> impl Iterator<Item = usize> {
    cores.iter().flat_map(|core| &core.cpus).copied()
}

fn joined(words: impl Iterator<Item = String>, between: &str) -> String {
    words.collect::<Vec<_>>().join(between)
}

/// The cores' CPUs as a hexadecimal number of any length.
fn mask(cores: &[HostCore]) -> String {
    let mut digits = vec![0_u8; cpus(cores).max().unwrap_or(0) / 4 + 1];
    for cpu in cpus(cores) {
        digits[cpu / 4] |= 1 << (cpu % 4);
    }
    format!("0x{}", joined(digits.iter().rev().map(|digit| format!("{digit:x}")), ""))
}

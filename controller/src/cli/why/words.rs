//! The sentences of a diagnosis.

use lockstep_model::look::{Communicator, Envelope, Peer, Stance, Wait};
use lockstep_model::verdict::{Cause, Finding, Group, Verdict};
use lockstep_report::summary::figures::seconds;

/// The most ranges, and steps of a cycle, that are spelt out.
const MOST_NAMED: usize = 8;

/// Such as `rank 3` or `ranks 0-2, 4-63`. The numbers must rise.
pub fn ranks(numbers: &[u32]) -> String {
    let runs: Vec<&[u32]> = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).collect();
    let (named, rest) = runs.split_at(runs.len().min(MOST_NAMED));
    let name = |run: &&[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let list = named.iter().map(name).collect::<Vec<_>>().join(", ");
    match (numbers.len(), rest.iter().map(|run| run.len()).sum::<usize>()) {
        (1, _) => format!("rank {list}"),
        (_, 0) => format!("ranks {list}"),
        (_, more) => format!("ranks {list} and {more} more"),
    }
}

pub fn title(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Deadlock => "Deadlock",
        Verdict::Stalled => "Stalled",
        Verdict::Frozen => "Frozen",
        Verdict::Straggler => "Straggler",
        Verdict::Unknown => "Unknown",
        Verdict::Starting => "Starting",
        Verdict::Healthy => "Healthy",
        Verdict::Finished => "Finished",
    }
}

/// What follows the title.
pub fn summary(finding: &Finding) -> String {
    let culprits = ranks(&finding.culprits);
    let (is, has) = if finding.culprits.len() == 1 { ("is", "has") } else { ("are", "have") };
    let stance = stance_of_culprits(finding);
    match (finding.verdict, &finding.cause) {
        (_, Some(Cause::Cycle { ranks })) => cycle(ranks),
        (_, Some(Cause::MismatchedCollectives)) => {
            let calls = finding.groups.iter().filter(|group| group.stance == Stance::Blocked);
            let mut names: Vec<_> = calls.filter_map(|it| it.function.as_deref()).collect();
            names.sort_unstable();
            names.dedup();
            match &*names {
                [name] => format!("mismatched collectives: ranks give {name} different roots."),
                _ => format!("mismatched collectives: ranks are in {}.", names.join(" and ")),
            }
        }
        (_, Some(Cause::PeerGone)) => match stance {
            Some(Stance::Finalized) => {
                format!("{culprits} {has} gone to MPI_Finalize while others wait.")
            }
            _ => format!("{culprits} {has} gone while others wait."),
        },
        (_, Some(Cause::NoSender)) => format!("no rank is left to send to {culprits}."),
        (Verdict::Stalled, _) => "every rank waits in MPI, and none gets on.".into(),
        (Verdict::Frozen, _) => match stance {
            Some(Stance::Frozen) => format!("Lockstep has frozen {culprits}."),
            Some(Stance::Stopped) => format!("a signal or a debugger has stopped {culprits}."),
            _ => format!("{culprits} {is} frozen or stopped, and not all by Lockstep."),
        },
        (Verdict::Straggler, _) => {
            let doing = stance.filter(|&it| it != Stance::Progressing).map(activity);
            format!(
                "the job waits for {culprits}, which {is} {}.",
                doing.unwrap_or("busy outside MPI")
            )
        }
        (Verdict::Starting, _) => format!("{culprits} {is} still in MPI_Init."),
        (Verdict::Unknown, _) => "the answer lies with ranks that could not be seen.".into(),
        (Verdict::Finished, _) => "every rank has left MPI.".into(),
        (Verdict::Healthy | Verdict::Deadlock, _) => {
            let moves = |it: &Group| matches!(it.stance, Stance::Progressing | Stance::Computing);
            match finding.groups.iter().any(moves) {
                true => "the ranks are at work, and none holds up the job.".into(),
                false => "MPI holds nothing up; the ranks rest in the program's own code.".into(),
            }
        }
    }
}

fn stance_of_culprits(finding: &Finding) -> Option<Stance> {
    let has_culprit = |group: &&Group| {
        group.ranks.iter().any(|rank| finding.culprits.binary_search(rank).is_ok())
    };
    let mut stances = finding.groups.iter().filter(has_culprit).map(|group| group.stance);
    stances.next().filter(|&first| stances.all(|stance| stance == first))
}

fn cycle(ranks: &[u32]) -> String {
    let mut steps: Vec<String> = ranks.iter().take(MOST_NAMED).map(u32::to_string).collect();
    steps.extend((ranks.len() > MOST_NAMED).then(|| "…".into()));
    steps.extend(ranks.first().map(u32::to_string));
    match ranks {
        [rank] => format!("rank {rank} waits for itself."),
        _ => {
            format!("{} ranks wait for each other in a cycle: {}.", ranks.len(), steps.join(" → "))
        }
    }
}

pub fn advice(finding: &Finding) -> Option<&'static str> {
    let is_in = |name: &str| finding.groups.iter().any(|it| it.function.as_deref() == Some(name));
    Some(match (finding.verdict, &finding.cause) {
        (_, Some(Cause::Cycle { .. })) if is_in("MPI_Send") && !is_in("MPI_Recv") => {
            "A large MPI_Send waits for its receive. Post MPI_Irecv first, or use MPI_Sendrecv."
        }
        (_, Some(Cause::Cycle { .. })) => {
            "Check the peers, the tags and the order of these calls. Waiting will not help."
        }
        (_, Some(Cause::MismatchedCollectives)) => {
            "All ranks of a communicator must make the same collectives in the same order."
        }
        (_, Some(Cause::PeerGone)) => "Look for an early exit in that rank's code and output.",
        (_, Some(Cause::NoSender)) => "Check that as many messages are sent as are received.",
        (Verdict::Stalled, _) => {
            "This is a deadlock unless a very long transfer is under way; what is known of these \
             calls does not prove it. Ask again in a minute, with `--watch 10`."
        }
        (Verdict::Frozen, _) if stance_of_culprits(finding) == Some(Stance::Frozen) => {
            "It goes on in its next turn or, if it was suspended, after `lockstep resume`."
        }
        _ => return None,
    })
}

fn activity(stance: Stance) -> &'static str {
    match stance {
        Stance::Blocked => "waiting",
        Stance::Polling => "polling",
        Stance::Progressing => "making progress",
        Stance::Computing => "computing",
        Stance::Asleep => "asleep outside MPI",
        Stance::InIo => "waiting for a disk or a file server",
        Stance::Stopped => "stopped by a signal or a debugger",
        Stance::Frozen => "frozen by Lockstep",
        Stance::FrozenByOther => "frozen by something other than Lockstep",
        Stance::Starting => "in MPI_Init",
        Stance::Finalized => "in or past MPI_Finalize",
        Stance::Died => "gone without MPI_Finalize",
        Stance::Unknown => "not seen well enough to tell",
    }
}

/// What a group of ranks is doing.
pub fn doing(group: &Group) -> String {
    let bound = if group.is_timed && group.ranks.len() == 1 { "" } else { "at least " };
    // A lower bound must not be rounded up.
    let time = match group.for_s {
        time if time < 600.0 => format!("{:.1} s", (time * 10.0).floor() / 10.0),
        time => seconds(time.floor()),
    };
    let lasted = format!("for {bound}{time}");
    let activity = activity(group.stance);
    match (group.stance, &group.function) {
        (Stance::Blocked, Some(call)) => format!("in {call} {lasted}"),
        (Stance::Polling, Some(call)) => format!("polling with {call}"),
        (Stance::Progressing, Some(call)) => format!("{activity}, mostly in {call}"),
        (Stance::Progressing, None) => format!("{activity}, mostly outside MPI"),
        (Stance::Computing, Some(call)) => format!("{activity}, with a thread in {call}"),
        (Stance::Starting | Stance::Finalized, _) | (_, None) => activity.into(),
        (_, Some(call)) => format!("{activity}, in {call}"),
    }
}

/// Whom a point-to-point call waits on. `None` for other calls.
pub fn exchange(wait: &Wait) -> Option<String> {
    let end = |verb: &str, Envelope { peer, tag }| {
        let peer = match peer {
            Peer::Rank(rank) => format!("rank {rank}"),
            Peer::Untranslated(rank) => format!("rank {rank} of its own communicator"),
            Peer::Any => "any rank".into(),
            Peer::Unknown => "an unknown rank".into(),
        };
        format!("{verb} {peer}{}", tag.map(|tag| format!(" (tag {tag})")).unwrap_or_default())
    };
    let to = wait.to.map(|to| end("to send to", to));
    let from = wait.from.map(|from| end("to receive from", from));
    to.into_iter().chain(from).reduce(|to, from| format!("{to}, or {from}"))
}

/// Whom a group that is in any other call waits on.
pub fn gathering(group: &Group, wait: &Wait) -> String {
    let root = wait.root.map(|root| format!(" with root {root}")).unwrap_or_default();
    let among = match &wait.communicator {
        Communicator::World => "on MPI_COMM_WORLD",
        _ => "on another communicator",
    };
    match group.waits_on.as_deref() {
        None => "whom it waits on is not known".into(),
        Some([]) => format!("{among}{root}, which every member has joined"),
        Some(absent) => format!("{among}{root}, without {}", ranks(absent)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_lists_of_ranks_are_cut_short() {
        assert_eq!(ranks(&[3]), "rank 3");
        assert_eq!(ranks(&[0, 1, 2, 4, u32::MAX]), "ranks 0-2, 4, 4294967295");
        let even: Vec<u32> = (0..10_000).step_by(2).collect();
        assert_eq!(ranks(&even), "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 4992 more");
    }
}

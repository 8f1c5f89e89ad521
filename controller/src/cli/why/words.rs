//! The sentences of a diagnosis.

use lockstep_model::inspection::{Communicator, PeerAndTag, Wait, WaitPeer, WaitState};
use lockstep_model::verdict::{DeadlockCause, HangDiagnosis, RankGroup, Verdict};
use lockstep_text::figures::seconds;

/// The most ranges, and steps of a cycle, that are spelt out.
const MAX_NAMED: usize = 8;

/// Lists ranks, such as `rank 3` or `ranks 0-2, 4-63`. The numbers must be in increasing order.
pub fn ranks(numbers: &[u32]) -> String {
    let runs: Vec<&[u32]> = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).collect();
    let (named, rest) = runs.split_at(runs.len().min(MAX_NAMED));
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

/// The sentence that follows the verdict's title.
pub fn summary(world: &HangDiagnosis) -> String {
    let culprits = ranks(&world.culprits);
    let (is, has) = if world.culprits.len() == 1 { ("is", "has") } else { ("are", "have") };
    let state = state_of_culprits(world);
    match (world.verdict, &world.cause) {
        (_, Some(DeadlockCause::Cycle { ranks })) => cycle(ranks),
        (_, Some(DeadlockCause::MismatchedCollectives)) => {
            let calls = world.groups.iter().filter(|group| group.state == WaitState::Blocked);
            let mut names: Vec<_> = calls.filter_map(|it| it.function.as_deref()).collect();
            names.sort_unstable();
            names.dedup();
            match &*names {
                [name] => format!("mismatched collectives: ranks give {name} different roots."),
                _ => format!("mismatched collectives: ranks are in {}.", names.join(" and ")),
            }
        }
        (_, Some(DeadlockCause::PeerGone)) => match state {
            Some(WaitState::Finalized) => {
                format!("{culprits} {has} gone to MPI_Finalize while others wait.")
            }
            _ => format!("{culprits} {has} gone while others wait."),
        },
        (_, Some(DeadlockCause::NoSender)) => format!("no rank is left to send to {culprits}."),
        (Verdict::Stalled, _) => "every rank waits in MPI, and none gets on.".into(),
        (Verdict::Frozen, _) => match state {
            Some(WaitState::Frozen) => format!("Lockstep has frozen {culprits}."),
            Some(WaitState::Stopped) => format!("a signal or a debugger has stopped {culprits}."),
            _ => format!("{culprits} {is} frozen or stopped, and not all by Lockstep."),
        },
        (Verdict::Straggler, _) => {
            let doing = state.filter(|&it| it != WaitState::Progressing).map(activity);
            format!(
                "the job waits for {culprits}, which {is} {}.",
                doing.unwrap_or("busy outside MPI")
            )
        }
        (Verdict::Starting, _) => format!("{culprits} {is} still in MPI_Init."),
        (Verdict::Unknown, _) => "the answer lies with ranks that could not be seen.".into(),
        (Verdict::Finished, _) => "every rank has left MPI.".into(),
        (Verdict::Healthy | Verdict::Deadlock, _) => {
            let moves =
                |it: &RankGroup| matches!(it.state, WaitState::Progressing | WaitState::Computing);
            match world.groups.iter().any(moves) {
                true => "the ranks are at work, and none holds up the job.".into(),
                false => "MPI holds nothing up; the ranks rest in the program's own code.".into(),
            }
        }
    }
}

fn state_of_culprits(world: &HangDiagnosis) -> Option<WaitState> {
    let has_culprit = |group: &&RankGroup| {
        group.ranks.iter().any(|rank| world.culprits.binary_search(rank).is_ok())
    };
    let mut states = world.groups.iter().filter(has_culprit).map(|group| group.state);
    states.next().filter(|&first| states.all(|state| state == first))
}

fn cycle(ranks: &[u32]) -> String {
    let mut steps: Vec<String> = ranks.iter().take(MAX_NAMED).map(u32::to_string).collect();
    steps.extend((ranks.len() > MAX_NAMED).then(|| "…".into()));
    steps.extend(ranks.first().map(u32::to_string));
    match ranks {
        [rank] => format!("rank {rank} waits for itself."),
        _ => {
            format!("{} ranks wait for each other in a cycle: {}.", ranks.len(), steps.join(" → "))
        }
    }
}

pub fn advice(world: &HangDiagnosis) -> Option<&'static str> {
    let is_in = |name: &str| world.groups.iter().any(|it| it.function.as_deref() == Some(name));
    Some(match (world.verdict, &world.cause) {
        (_, Some(DeadlockCause::Cycle { .. })) if is_in("MPI_Send") && !is_in("MPI_Recv") => {
            "A large MPI_Send waits for its receive. Post MPI_Irecv first, or use MPI_Sendrecv."
        }
        (_, Some(DeadlockCause::Cycle { .. })) => {
            "Check the peers, the tags and the order of these calls. Waiting will not help."
        }
        (_, Some(DeadlockCause::MismatchedCollectives)) => {
            "All ranks of a communicator must make the same collectives in the same order."
        }
        (_, Some(DeadlockCause::PeerGone)) => {
            "Look for an early exit in that rank's code and output."
        }
        (_, Some(DeadlockCause::NoSender)) => {
            "Check that as many messages are sent as are received."
        }
        (Verdict::Stalled, _) => {
            "This is a deadlock unless a very long transfer is under way; what is known of these \
             calls does not prove it. Ask again in a minute, with `--watch 10`."
        }
        (Verdict::Frozen, _) if state_of_culprits(world) == Some(WaitState::Frozen) => {
            "It goes on in its next turn or, if it was suspended, after `lockstep resume`."
        }
        _ => return None,
    })
}

fn activity(state: WaitState) -> &'static str {
    match state {
        WaitState::Blocked => "waiting",
        WaitState::Polling => "polling",
        WaitState::Progressing => "making progress",
        WaitState::Computing => "computing",
        WaitState::Asleep => "asleep outside MPI",
        WaitState::InIo => "waiting for a disk or a file server",
        WaitState::Stopped => "stopped by a signal or a debugger",
        WaitState::Frozen => "frozen by Lockstep",
        WaitState::FrozenByOther => "frozen by something other than Lockstep",
        WaitState::Starting => "in MPI_Init",
        WaitState::Finalized => "in or past MPI_Finalize",
        WaitState::Died => "gone without MPI_Finalize",
        WaitState::Unknown => "not seen well enough to tell",
    }
}

/// What a group of ranks is doing.
pub fn doing(group: &RankGroup) -> String {
    let bound = if group.is_timed && group.ranks.len() == 1 { "" } else { "at least " };
    // Round down, since the time may be a lower bound.
    let time = match group.for_s {
        time if time < 600.0 => format!("{:.1} s", (time * 10.0).floor() / 10.0),
        time => seconds(time.floor()),
    };
    let lasted = format!("for {bound}{time}");
    let activity = activity(group.state);
    match (group.state, &group.function) {
        (WaitState::Blocked, Some(call)) => format!("in {call} {lasted}"),
        (WaitState::Polling, Some(call)) => format!("polling with {call}"),
        (WaitState::Progressing, Some(call)) => format!("{activity}, mostly in {call}"),
        (WaitState::Progressing, None) => format!("{activity}, mostly outside MPI"),
        (WaitState::Computing, Some(call)) => format!("{activity}, with a thread in {call}"),
        (WaitState::Starting | WaitState::Finalized, _) | (_, None) => activity.into(),
        (_, Some(call)) => format!("{activity}, in {call}"),
    }
}

/// Describes the peers that a point-to-point call waits for. `None` for other calls.
pub fn exchange(wait: &Wait) -> Option<String> {
    let end = |verb: &str, PeerAndTag { peer, tag }| {
        let peer = match peer {
            WaitPeer::Rank(rank) => format!("rank {rank}"),
            WaitPeer::Untranslated(rank) => format!("rank {rank} of its own communicator"),
            WaitPeer::Any => "any rank".into(),
            WaitPeer::Unknown => "an unknown rank".into(),
        };
        format!("{verb} {peer}{}", tag.map(|tag| format!(" (tag {tag})")).unwrap_or_default())
    };
    let to = wait.to.map(|to| end("to send to", to));
    let from = wait.from.map(|from| end("to receive from", from));
    to.into_iter().chain(from).reduce(|to, from| format!("{to}, or {from}"))
}

/// Describes what a group waits for in a call that names no peer, such as a collective.
pub fn collective_wait(group: &RankGroup, wait: &Wait) -> String {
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

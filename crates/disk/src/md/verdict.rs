//! Decides, from their superblocks alone, which halves of a mirror hold its newest data.
//!
//! A half that runs alone strikes the other from its own superblock before its first write. So a half that still
//! counts the other has never run without it, and if neither counts the other, each has writes that the other lacks.

use super::Superblock;

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The places of the one or two halves that have every write. The first is complete, and the second may be one that
    /// was being filled. All others can be overwritten.
    Run(Vec<usize>),
    /// Each of these has writes that another lacks.
    Diverged(Vec<usize>),
    /// None holds a whole volume.
    Incomplete,
}

/// `halves` are of one array, in any order.
pub fn judge(halves: &[&Superblock]) -> Verdict {
    let complete: Vec<_> = (0..halves.len()).filter(|index| halves[*index].is_complete()).collect();
    let leads = |index: &usize| {
        complete.iter().all(|other| other == index || halves[*other].can_follow(halves[*index]))
    };
    let newest = |index: &usize| (halves[*index].events, halves[*index].device);
    match complete.iter().copied().filter(leads).max_by_key(newest) {
        Some(leader) => {
            let level = (0..halves.len()).filter(|other| halves[*other].is_level_with(halves[leader]));
            Verdict::Run([leader].into_iter().chain(level.max_by_key(newest)).collect())
        }
        None if complete.is_empty() => Verdict::Incomplete,
        None => Verdict::Diverged(complete),
    }
}

//! Chooses the second disk of a mirror, by the rules for the first.

use ashlar_formats::disk::Selector;
use ashlar_formats::install::InstallConfig;

use super::{Action, Disk, Doubt, Holds, Wishes, interpret, matches, names};

pub const QUESTION: &str = "type the names of two blank disks to install on both, \"wipe NAME NAME\" to erase two \
                            disks and install on them, or \"boot NAME\" to start an installation";

/// Whether `install.disk` is the rule for both disks.
pub fn shares_rule(config: &InstallConfig) -> bool {
    config.mirror && config.second_disk.is_empty() && !config.disk.is_unique()
}

fn pair<'a>(first: &'a Disk, second: &'a Disk) -> Result<Action<'a>, String> {
    if first == second {
        return Err("a mirror needs two disks".into());
    }
    if first.info.sector_size != second.info.sector_size {
        return Err(format!("{} have sectors of different sizes", names(&[first, second])));
    }
    Ok(Action::Mirror([first, second]))
}

pub fn choose<'a>(disks: &'a [Disk], first: &'a Disk, requests: &Wishes) -> Result<Action<'a>, Doubt> {
    let config = requests.config;
    let rule: &Selector = if shares_rule(config) { &config.disk } else { &config.second_disk };
    let may_erase = rule.is_unique() && (config.wipe || config.reinstall.count() > 0);
    let is_ready = |disk: &&Disk| {
        *disk != first
            && matches(rule, disk)
            && disk.flaw(requests.least_size).is_none()
            && (may_erase || disk.holds == Holds::Nothing)
    };
    match disks.iter().filter(is_ready).collect::<Vec<_>>()[..] {
        [second] => pair(first, second),
        [] => Err(format!("no disk besides {} is blank, large enough and matches ({rule})", first.info.name)),
        ref several => Err(format!("{} could each be the second; set install.second_disk", names(several))),
    }
    .map_err(Doubt::NoSecond)
}

/// As [`interpret`], where a mirror is wanted.
pub fn interpret_pair<'a>(line: &str, disks: &'a [Disk], least_size: u64) -> Result<Action<'a>, String> {
    let line = line.to_ascii_lowercase();
    let (verb, names) = match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["boot", _] => return interpret(&line, disks, least_size),
        ["wipe", first, second] => ("wipe", [first, second]),
        [first, second] if first != "wipe" => ("", [first, second]),
        _ => return Err("install.mirror is set, so name two disks".into()),
    };
    let [first, second] = names.map(|name| interpret(&format!("{verb} {name}"), disks, least_size));
    match (first?, second?) {
        (Action::Install(first), Action::Install(second)) => pair(first, second),
        _ => Err("that is not an answer".into()),
    }
}

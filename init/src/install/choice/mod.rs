//! Chooses the disk to install on, or the installation to boot.
//!
//! Never the medium we booted from, and never a disk with data on it unless the config or the operator names
//! it. The order in which the kernel found the disks never matters.

pub mod second;

use std::fmt;

use ashlar_formats::disk::{DiskInfo, Selector, Transport};
use ashlar_formats::install::InstallConfig;
use ashlar_formats::units::ByteSize;
use uuid::Uuid;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holds {
    /// Or an installation that was cut off.
    Nothing,
    /// A finished installation of an image of this name.
    Installation(Installation),
    /// Something else that firmware can boot, in words.
    System(String),
    /// Anything else, in words.
    Data(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Installation {
    pub esp: Uuid,
    /// The id of the mirror that it is a half of.
    pub mirror: Option<Uuid>,
    /// Its release manifest is signed by a key that this image trusts.
    pub is_ours: bool,
    /// The highest `reinstall` that it has obeyed.
    pub reinstalls: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    pub info: DiskInfo,
    pub is_medium: bool,
    pub holds: Holds,
}

pub struct Wishes<'a> {
    pub config: &'a InstallConfig,
    pub least_size: u64,
    /// The ESP that our boot entry points to, if the firmware has one.
    pub boot_entry: Option<Uuid>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action<'a> {
    Install(&'a Disk),
    Mirror([&'a Disk; 2]),
    Boot(&'a Disk),
}

/// Why the operator must choose.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Doubt {
    #[error("no disk is blank, fixed and large enough")]
    NoBlank,
    #[error("{0} are all blank; to choose one in the node config, set install.disk")]
    Blanks(String),
    #[error("{0} all hold an installation; to choose one in the node config, set install.disk")]
    Installations(String),
    #[error(
        "{0} holds an image of this name that these keys did not sign; to replace it, set install.reinstall"
    )]
    Stranger(String),
    #[error("{0} holds another system; to install beside it, set install.disk in the node config")]
    OtherSystem(String),
    #[error("no disk matches install.disk ({0})")]
    NoMatch(String),
    #[error("{0} all match install.disk, which must name one disk to be wiped")]
    Matches(String),
    #[error("{0} matches install.disk, but {1}")]
    Unfit(String, String),
    #[error("install.mirror is set, but {0}")]
    NoSecond(String),
}

impl Disk {
    /// Why nothing can be installed here, whatever it holds.
    fn flaw(&self, least_size: u64) -> Option<String> {
        let info = &self.info;
        let flaws = [
            (self.is_medium, "it is the installer's own medium".into()),
            (info.read_only || info.optical, "it is read-only".into()),
            (
                ![512, 4096].contains(&info.sector_size),
                format!("its sectors have {} bytes", info.sector_size),
            ),
            (info.size < least_size, format!("it is smaller than the {} needed", ByteSize(least_size))),
        ];
        flaws.into_iter().find_map(|(applies, flaw)| applies.then_some(flaw))
    }

    pub fn installation(&self) -> Option<&Installation> {
        match &self.holds {
            Holds::Installation(installation) if !self.is_medium && !self.info.optical => Some(installation),
            _ => None,
        }
    }

    /// Whether both are halves of one mirror.
    pub fn is_mirrored_on(&self, other: &Self) -> bool {
        let mirror = |disk: &Self| disk.installation().and_then(|found| found.mirror);
        self != other && mirror(self).is_some() && mirror(self) == mirror(other)
    }

    /// A line for the operator.
    pub fn describe(&self, least_size: u64) -> String {
        let wwn = self.info.wwn.as_ref().map_or(String::new(), |wwn| format!(" wwn {wwn}"));
        let flaw = self.flaw(least_size).map_or(String::new(), |flaw| format!("; {flaw}"));
        format!("{}{wwn}: {}{flaw}", self.info, self.holds)
    }
}

impl fmt::Display for Holds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nothing => "blank",
            Self::Installation(Installation { is_ours: true, .. }) => "an installation of this image",
            Self::Installation(_) => "an installation that these keys did not sign",
            Self::System(what) | Self::Data(what) => what,
        })
    }
}

fn names(disks: &[&Disk]) -> String {
    let mut names: Vec<_> = disks.iter().map(|disk| disk.info.name.as_str()).collect();
    names.sort_unstable();
    names.join(" and ")
}

fn matches(rule: &Selector, disk: &Disk) -> bool {
    // A loose rule does not reach a backup drive or a management controller's virtual disk.
    let takes_removable = rule.is_unique() || rule.transport == Some(Transport::Usb);
    rule.matches(&disk.info) && (takes_removable || !disk.info.removable)
}

pub fn choose<'a>(disks: &'a [Disk], requests: &Wishes) -> Result<Action<'a>, Doubt> {
    match choose_first(disks, requests)? {
        Action::Install(first) if requests.config.mirror => second::choose(disks, first, requests),
        action => Ok(action),
    }
}

fn choose_first<'a>(disks: &'a [Disk], requests: &Wishes) -> Result<Action<'a>, Doubt> {
    let (rule, of_second) = (&requests.config.disk, &requests.config.second_disk);
    let is_second = |disk: &Disk| !rule.is_unique() && !of_second.is_empty() && matches(of_second, disk);
    let matching: Vec<_> = disks.iter().filter(|disk| matches(rule, disk) && !is_second(disk)).collect();
    let named = || match matching[..] {
        [] => Err(Doubt::NoMatch(rule.to_string())),
        [disk] => {
            disk.flaw(requests.least_size).map_or(Ok(disk), |flaw| Err(Doubt::Unfit(names(&matching), flaw)))
        }
        _ => Err(Doubt::Matches(names(&matching))),
    };

    // The config has been checked, but data is at stake.
    let reinstall = if rule.is_unique() { requests.config.reinstall.count() } else { 0 };
    if reinstall > 0
        && matching.iter().any(|disk| disk.installation().is_none_or(|done| done.reinstalls < reinstall))
    {
        return named().map(Action::Install);
    }
    if let Some(disk) = installation(disks, &matching, requests.boot_entry)? {
        return Ok(Action::Boot(disk));
    }
    if requests.config.wipe && rule.is_unique() {
        return named().map(Action::Install);
    }
    // The machine is in use, and may have booted the installer by accident.
    let is_system =
        |disk: &&Disk| matches!(disk.holds, Holds::System(_)) && !disk.is_medium && !disk.info.optical;
    let systems: Vec<_> = matching.iter().copied().filter(is_system).collect();
    if rule.is_empty() && !systems.is_empty() {
        return Err(Doubt::OtherSystem(names(&systems)));
    }
    let is_ready = |disk: &&Disk| disk.holds == Holds::Nothing && disk.flaw(requests.least_size).is_none();
    match matching.iter().copied().filter(is_ready).collect::<Vec<_>>()[..] {
        [disk] => Ok(Action::Install(disk)),
        [a, b] if second::shares_rule(requests.config) => {
            Ok(Action::Install(if a.info.name < b.info.name { a } else { b }))
        }
        [] if rule.is_empty() || matching.len() > 1 => Err(Doubt::NoBlank),
        [] => {
            let cure = "to erase it, name its serial or wwn and set install.wipe";
            let disk = named()?;
            Err(Doubt::Unfit(disk.info.name.clone(), format!("it holds {}; {cure}", disk.holds)))
        }
        ref blanks => Err(Doubt::Blanks(names(blanks))),
    }
}

/// The installation to boot. Of several: that which the rule picks, or else that which the firmware knows.
fn installation<'a>(
    disks: &'a [Disk],
    matching: &[&Disk],
    entry: Option<Uuid>,
) -> Result<Option<&'a Disk>, Doubt> {
    let all: Vec<_> = disks.iter().filter_map(|disk| Some((disk, disk.installation()?))).collect();
    let rank = |&(disk, found): &(&Disk, &Installation)| {
        (found.is_ours, matching.contains(&disk), Some(found.esp) == entry)
    };
    let Some(top) = all.iter().map(rank).max() else { return Ok(None) };
    match all.iter().filter(|found| rank(found) == top).map(|(disk, _)| *disk).collect::<Vec<_>>()[..] {
        ref strangers if !top.0 => Err(Doubt::Stranger(names(strangers))),
        [disk] => Ok(Some(disk)),
        // Whichever half boots finds out which is newer.
        [a, b] if a.is_mirrored_on(b) => Ok(Some(if a.info.name < b.info.name { a } else { b })),
        ref several => Err(Doubt::Installations(names(several))),
    }
}

pub const QUESTION: &str = "type the name of a blank disk to install on it, \"wipe NAME\" to erase a disk and \
                            install on it, or \"boot NAME\" to start an installation";

/// What a line that the operator typed asks for, or why it is not done.
pub fn interpret<'a>(line: &str, disks: &'a [Disk], least_size: u64) -> Result<Action<'a>, String> {
    let line = line.to_ascii_lowercase();
    let (verb, name) = match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name] => ("", name),
        [verb @ ("wipe" | "boot"), name] => (verb, name),
        _ => return Err("that is not an answer".into()),
    };
    let name = name.strip_prefix("/dev/").unwrap_or(name);
    let disk = disks.iter().find(|disk| disk.info.has_path(name)).ok_or("there is no disk of that name")?;
    match (verb, disk.flaw(least_size)) {
        ("boot", _) => {
            disk.installation().map(|_| Action::Boot(disk)).ok_or(format!("{name} holds no installation"))
        }
        (_, Some(flaw)) => Err(format!("{name} cannot be used: {flaw}")),
        ("", _) if disk.holds != Holds::Nothing => {
            Err(format!("{name} holds {}; to erase it, type \"wipe {name}\"", disk.holds))
        }
        _ => Ok(Action::Install(disk)),
    }
}

#[cfg(test)]
mod tests;

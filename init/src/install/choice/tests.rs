use ashlar_formats::disk::Selector;
use ashlar_formats::install::Reinstall;
use ashlar_formats::units::GIB;
use proptest::prelude::*;

use super::*;

const LEAST: u64 = 5 * GIB;
const KINDS: [&str; 9] = ["blank", "data", "ours", "redone", "stranger", "medium", "usb", "tiny", "cd"];

/// A disk whose name says what it is, such as "data2", and is its serial number too.
fn disk(name: &str) -> Disk {
    let kind = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let installation = |is_ours, reinstalls| {
        let (esp, mirror) = (Uuid::from_u128(name.len() as u128), (kind == "half").then_some(Uuid::max()));
        Holds::Installation(Installation { esp, mirror, is_ours, reinstalls })
    };
    let info = DiskInfo {
        name: name.into(),
        serial: Some(name.into()),
        size: if kind == "tiny" { GIB } else { 100 * GIB },
        sector_size: 512,
        transport: if kind == "usb" { Transport::Usb } else { Transport::Nvme },
        removable: kind == "usb",
        optical: kind == "cd",
        ..DiskInfo::default()
    };
    let holds = match kind {
        "data" => Holds::Data("an XFS file system".into()),
        "windows" => Holds::System("another system".into()),
        "ours" | "half" => installation(true, 0),
        "redone" => installation(true, 1),
        "stranger" => installation(false, 0),
        _ => Holds::Nothing,
    };
    Disk { info, is_medium: kind == "medium", holds }
}

fn config(words: &str) -> InstallConfig {
    let mut config = InstallConfig::default();
    for word in words.split_whitespace() {
        match word {
            "wipe" => config.wipe = true,
            "mirror" => config.mirror = true,
            _ if word.starts_with('+') => config.second_disk.serial = Some(word[1..].into()),
            "reinstall" => config.reinstall = Reinstall::Flag(true),
            "reinstall2" => config.reinstall = Reinstall::Count(2),
            "nvme" => config.disk.transport = Some(Transport::Nvme),
            "large" => config.disk = Selector { min_size: Some(ByteSize(GIB)), ..Selector::default() },
            serial => config.disk.serial = Some(serial.into()),
        }
    }
    config
}

fn said(outcome: Result<Action, impl ToString>) -> String {
    match outcome {
        Ok(Action::Install(disk)) => format!("install {}", disk.info.name),
        Ok(Action::Mirror([a, b])) => format!("mirror {} {}", a.info.name, b.info.name),
        Ok(Action::Boot(disk)) => format!("boot {}", disk.info.name),
        Err(doubt) => format!("ask: {}", doubt.to_string()),
    }
}

fn outcome(disks: &[Disk], words: &str, boot_entry: Option<Uuid>) -> String {
    said(choose(disks, &Wishes { config: &config(words), least_size: LEAST, boot_entry }))
}

#[test]
fn each_machine_gets_the_safe_answer() {
    let cases = [
        ("medium blank", "", "install blank"),
        ("medium usb tiny cd data blank", "", "install blank"),
        ("medium data", "", "ask: no disk is blank"),
        ("blank1 blank2", "", "ask: blank1 and blank2 are all blank"),
        ("blank1 blank2", "blank2", "install blank2"),
        ("windows blank", "", "ask: windows holds another system"),
        ("windows blank", "blank", "install blank"),
        ("windows ours", "", "boot ours"),
        ("data blank", "nvme", "install blank"),
        ("usb", "large", "ask: no disk matches"),
        ("usb blank", "usb", "install usb"),
        ("blank", "other", "ask: no disk matches install.disk (serial \"other\")"),
        ("data blank", "data", "ask: data matches install.disk, but it holds an XFS"),
        ("data blank", "data wipe", "install data"),
        ("data", "nvme wipe", "ask: data matches"),
        ("data data", "data wipe", "ask: data and data all match"),
        ("medium", "medium wipe", "ask: medium matches install.disk, but it is the installer's own"),
        ("tiny", "tiny", "ask: tiny matches install.disk, but it is smaller than the 5 GiB"),
        ("ours blank", "", "boot ours"),
        ("ours blank", "blank", "boot ours"),
        ("ours", "ours wipe", "boot ours"),
        ("ours", "ours reinstall", "install ours"),
        ("ours", "absent reinstall", "boot ours"),
        ("ours", "nvme reinstall", "boot ours"),
        ("redone ours", "redone reinstall", "boot redone"),
        ("redone", "redone reinstall2", "install redone"),
        ("ours1 ours2", "", "ask: ours1 and ours2 all hold an installation"),
        ("stranger blank", "stranger wipe", "ask: stranger holds an image of this name"),
        ("stranger", "stranger reinstall", "install stranger"),
    ];
    for (names, words, expected) in cases {
        let found = outcome(&names.split(' ').map(disk).collect::<Vec<_>>(), words, None);
        assert!(found.starts_with(expected), "{names}, told {words:?}: {found}");
    }
    assert_eq!(outcome(&[disk("ours"), disk("ours22")], "", Some(Uuid::from_u128(6))), "boot ours22");
}

#[test]
fn the_operator_must_say_wipe_to_lose_data() {
    let disks = KINDS.map(disk);
    let cases = [
        (" /dev/BLANK\r", "install blank"),
        ("usb", "install usb"),
        ("data", "ask: data holds an XFS file system; to erase it, type \"wipe data\""),
        ("Wipe  data", "install data"),
        ("wipe medium", "ask: medium cannot be used"),
        ("wipe tiny", "ask: tiny cannot be used"),
        ("boot stranger", "boot stranger"),
        ("boot data", "ask: data holds no installation"),
        ("wipe", "ask: there is no disk"),
        ("wipe data blank", "ask: that is not an answer"),
        ("", "ask: that is not an answer"),
    ];
    for (line, expected) in cases {
        let found = said(interpret(line, &disks, LEAST));
        assert!(found.starts_with(expected), "{line:?}: {found}");
    }
}

proptest! {
    #[test]
    fn data_is_lost_only_by_name_and_order_never_matters(
        kinds in prop::collection::vec(prop::sample::select(&KINDS[..]), 1..6),
        named: prop::sample::Index,
        rule in prop::sample::select(&["", "nvme", "large", "by serial"][..]),
        leave in prop::sample::select(&["", "wipe", "reinstall", "wipe reinstall2"][..]),
    ) {
        let mut disks: Vec<_> = kinds.iter().zip(0..).map(|(kind, number)| disk(&format!("{kind}{number}"))).collect();
        let serial = named.get(&disks).info.name.clone();
        let words = format!("{} {leave}", rule.replace("by serial", &serial));
        let found = outcome(&disks, &words, None);
        if let Some(name) = found.strip_prefix("install ") {
            let target = disk(name);
            prop_assert_eq!(target.flaw(LEAST), None);
            prop_assert!(target.holds == Holds::Nothing || (rule == "by serial" && name == serial && !leave.is_empty()));
            prop_assert!(target.installation().is_none() || leave.contains("reinstall"));
        }
        disks.reverse();
        prop_assert_eq!(outcome(&disks, &words, None), found);
    }
}

#[test]
fn a_mirror_gets_two_disks_by_the_same_rules_or_none() {
    let machine = |names: &str| names.split(' ').map(disk).collect::<Vec<_>>();
    for (disks, words, expected) in [
        ("medium data blank2 blank1 usb", "mirror", "mirror blank1 blank2"),
        ("blank data tiny usb", "mirror", "ask: install.mirror is set, but no disk besides blank"),
        ("blank1 blank2 blank3", "mirror", "ask: blank1 and blank2 and blank3 are all blank"),
        ("blank1 blank2 blank3", "mirror blank3", "ask: install.mirror is set, but blank1 and blank2 could"),
        ("blank1 blank2 blank3", "mirror blank3 +blank1", "mirror blank3 blank1"),
        ("blank1 blank2", "mirror +blank1", "mirror blank2 blank1"),
        ("windows blank1 blank2", "mirror", "ask: windows holds another system"),
        ("data1 data2", "mirror wipe data1", "ask: install.mirror is set"),
        ("blank data", "mirror blank +data", "ask: install.mirror is set"),
        ("data1 data2", "mirror wipe data1 +data2", "mirror data1 data2"),
        ("half2 half1", "mirror", "boot half1"),
        ("half1 blank", "mirror", "boot half1"),
        ("blank half2", "mirror wipe blank +half2", "boot half2"),
        ("half1 half2", "mirror reinstall half1 +half2", "mirror half1 half2"),
    ] {
        let found = outcome(&machine(disks), words, None);
        assert!(found.starts_with(expected), "{disks} with {words}: {found}");
    }
    let disks = machine("blank1 blank2 data half");
    for (line, expected) in [
        ("blank1 blank2", "mirror blank1 blank2"),
        ("wipe data blank1", "mirror data blank1"),
        ("blank1 data", "ask: data holds"),
        ("blank1 blank1", "ask: a mirror needs two"),
        ("wipe data", "ask: install.mirror is set"),
        ("boot half", "boot half"),
    ] {
        let found = said(second::interpret_pair(line, &disks, LEAST));
        assert!(found.starts_with(expected), "{line}: {found}");
    }
}

use std::cell::Cell;
use std::os::unix::fs::FileExt;

use ashlar_disk::fat;
use ashlar_formats::release::{ESP_UKI, hash_tree};

use super::*;

/// Stops working after so many syncs. What a cut does to unsynced sectors is the editor's own test.
struct Mortal(File, Cell<u32>);

impl FileExt for Mortal {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.0.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        if self.1.get() == 0 { Err(io::ErrorKind::BrokenPipe.into()) } else { self.0.write_at(bytes, offset) }
    }
}

impl Device for Mortal {
    fn sync(&self) -> io::Result<()> {
        self.1.set(self.1.get().saturating_sub(1));
        Ok(())
    }
}

/// Here a UKI holds only its version.
fn machine() -> Mortal {
    let (esp, size) = (tempfile::tempfile().unwrap(), fat::least_size(0));
    esp.set_len(size).unwrap();
    let files = [
        (ESP_UKI, "1"),
        (ESP_LOADER, "old"),
        (ESP_FALLBACK_LOADER, "old"),
        ("ashlar/release.json", ""),
        (ESP_LOADER_CONF, "timeout 0\neditor no\nauto-entries no\nsecure-boot-enroll force\n"),
    ];
    fat::write(&esp, 0..size, fat::Options { sector_size: 512, volume_id: 1, epoch: 0 }, &files).unwrap();
    Mortal(esp, u32::MAX.into())
}

/// Chooses and counts as the loader does, and does what init first does.
fn boot(esp: &Mortal) -> Entries<'_, Mortal> {
    let mut loader = Entries::open(esp, (0, "")).unwrap();
    let entry = loader
        .all()
        .unwrap()
        .into_iter()
        .max_by_key(|it| (it.tries_left != Some(0), it.number, it.tries_left.is_none()))
        .unwrap();
    let version = String::from_utf8(loader.read(&entry.path).unwrap().unwrap()).unwrap().leak();
    if let Some(left) = entry.tries_left {
        let left = left.checked_sub(1).expect("there is always one that was kept");
        loader
            .editor
            .rename(&entry.path, &format!("ashlar-{}+{left}-{}.efi", entry.number, TRIES - left))
            .unwrap();
    }
    let mut entries = Entries::open(esp, (entry.number, version)).unwrap();
    entries.conclude().unwrap();
    entries
}

fn stage(entries: &mut Entries<Mortal>, version: &str) -> Result<u64> {
    let (slot, [uki, loader]) =
        (tempfile::tempfile()?, [version, "new"].map(|text| Blob::of(text.as_bytes())));
    let (root, name) = (hash_tree(&[[0; 32]; 2]).0, String::new());
    let header = Header {
        format: 1,
        name,
        version: version.into(),
        kubernetes: None,
        root,
        index: uki,
        uki,
        uki_pieces: Vec::new(),
        loader,
        offers: None,
    };
    slot.write_all_at(format!("{version}new").as_bytes(), root.size())?;
    entries.activate(&slot, &header, DEFAULT_TIMEOUT, Baseline::default())
}

fn failure(entries: &Entries<Mortal>) -> String {
    entries.status().unwrap().last.unwrap().failure.unwrap()
}

#[test]
fn a_version_that_is_never_kept_is_left_for_good_and_the_reason_stays() {
    let esp = machine();
    stage(&mut boot(&esp), "2").unwrap();
    assert_eq!([(); 4].map(|()| boot(&esp).running.1), ["2", "2", "1", "1"]);
    assert!(failure(&boot(&esp)).contains("started 2 times"));

    stage(&mut boot(&esp), "3").unwrap();
    let mut trial = boot(&esp);
    assert!(stage(&mut trial, "4").unwrap_err().to_string().contains("still on trial"));
    assert!(trial.give_up("web is down").unwrap());
    let back = boot(&esp);
    assert_eq!(
        (back.running.1, &*failure(&back), back.read(ESP_LOADER).unwrap().unwrap()),
        ("1", "web is down", b"old".into())
    );
}

#[test]
fn a_rollback_is_a_trial_too_and_the_loaders_change_one_at_a_time() {
    let esp = machine();
    stage(&mut boot(&esp), "2").unwrap();
    boot(&esp).keep().unwrap();
    let mut second = boot(&esp);
    assert_eq!(
        [ESP_LOADER, ESP_FALLBACK_LOADER].map(|path| second.read(path).unwrap().unwrap()),
        [b"new", b"old"]
    );
    assert!(second.spread_loader().unwrap() && !second.spread_loader().unwrap());
    assert_eq!(second.try_previous(DEFAULT_TIMEOUT, Baseline::default()).unwrap(), (3, "1".into()));
    assert_eq!([(); 3].map(|()| boot(&esp).running.1), ["1", "1", "2"]);
}

#[test]
fn a_cut_after_any_write_leaves_a_kept_version_and_the_next_update_works() {
    type Step = fn(&mut Entries<Mortal>) -> Result<()>;
    let steps: [(bool, Step); 4] = [
        (true, |entries| stage(entries, "3").map(drop)),
        (true, |entries| entries.try_previous(DEFAULT_TIMEOUT, Baseline::default()).map(drop)),
        (false, |entries| entries.keep()),
        (false, |entries| entries.give_up("unwell").map(drop)),
    ];
    for (is_kept_first, step) in steps {
        for syncs in 0.. {
            let esp = machine();
            stage(&mut boot(&esp), "2").unwrap();
            let mut entries = boot(&esp);
            if is_kept_first {
                entries.keep().unwrap();
            }
            esp.1.set(syncs);
            let is_whole = step(&mut entries).is_ok() && esp.1.get() > 0;
            esp.1.set(u32::MAX);
            let mut settled = (0..=TRIES).map(|_| boot(&esp)).last().unwrap();
            assert!(["1", "2"].contains(&settled.running.1) && settled.record.attempt.is_none(), "{syncs}");
            stage(&mut settled, "4").unwrap();
            assert_eq!((boot(&esp).running.1, boot(&esp).all().unwrap().len()), ("4", 2));
            if is_whole {
                break;
            }
        }
    }
}

#[test]
fn unstaging_never_turns_into_a_rollback() {
    let esp = machine();
    stage(&mut boot(&esp), "2").unwrap();
    boot(&esp).keep().unwrap();
    let mut entries = boot(&esp);
    assert_eq!(entries.unstage().unwrap(), None);
    assert_eq!(entries.status().unwrap().previous.as_deref(), Some("1"));

    stage(&mut entries, "3").unwrap();
    assert_eq!(entries.unstage().unwrap().as_deref(), Some("3"));
    assert_eq!(boot(&esp).running.1, "2");
}

fn machine_with_shim() -> Mortal {
    let esp = machine();
    let mut entries = boot(&esp);
    for copy in [ESP_LOADER, ESP_FALLBACK_LOADER] {
        entries.write(copy, b"shim 1").unwrap();
        entries.write(&beside(copy, SECOND_STAGE), b"old").unwrap();
    }
    esp
}

fn shims(entries: &Entries<Mortal>) -> [Vec<u8>; 2] {
    [ESP_LOADER, ESP_FALLBACK_LOADER].map(|path| entries.read(path).unwrap().unwrap())
}

#[test]
fn behind_shim_the_loader_is_the_second_stage_and_shim_waits_for_the_trial() {
    assert!(boot(&machine()).replace_shim(b"shim 2", b"manager", true).is_err());
    let esp = machine_with_shim();
    stage(&mut boot(&esp), "2").unwrap();
    let mut entries = boot(&esp);
    assert!(entries.replace_shim(b"shim 2", b"manager", true).is_err());
    entries.keep().unwrap();
    assert_eq!(shims(&entries), [b"shim 1"; 2]);
    entries.replace_shim(b"shim 2", b"manager", true).unwrap();
    assert_eq!(shims(&entries), [b"shim 2", b"shim 1"]);
    assert!(entries.spread_loader().unwrap());
    assert_eq!(entries.read(&beside(ESP_FALLBACK_LOADER, SECOND_STAGE)).unwrap().unwrap(), b"new");
    assert!(!entries.judge_shim(ESP_FALLBACK_LOADER, false).unwrap());
    assert!(!entries.judge_shim(ESP_LOADER, true).unwrap());
    assert_eq!(shims(&entries), [b"shim 2"; 2]);
}

#[test]
fn a_shim_that_locks_the_volume_is_taken_back_once_unless_it_revoked_the_old_one() {
    let esp = machine_with_shim();
    let mut entries = boot(&esp);
    entries.replace_shim(b"shim 2", b"manager", true).unwrap();
    assert!(!entries.judge_shim(ESP_FALLBACK_LOADER, true).unwrap(), "that is still the old one");
    entries.spread_loader().unwrap();
    assert!(entries.judge_shim(ESP_LOADER, true).unwrap());
    assert_eq!(shims(&entries), [b"shim 1"; 2]);
    assert!(entries.check_takes_shim(b"shim 2").unwrap_err().to_string().contains("stayed locked"));

    entries.replace_shim(b"shim 3", b"manager", false).unwrap();
    assert!(!entries.judge_shim(ESP_LOADER, true).unwrap());
    assert_eq!(shims(&entries)[0], b"shim 3");
}

#[test]
fn a_loader_whose_menu_a_stray_byte_opens_is_mended_once() {
    let esp = machine();
    assert!(boot(&esp).mend_loader_conf().unwrap() && !boot(&esp).mend_loader_conf().unwrap());
    assert_eq!(boot(&esp).read(ESP_LOADER_CONF).unwrap().unwrap(), loader_conf(false).as_bytes());
}

#[test]
fn a_version_that_never_said_that_it_knows_mirrors_is_not_returned_to() {
    let esp = machine();
    let mut first = boot(&esp);
    stage(&mut first, "2").unwrap();
    // As the first release leaves the record.
    first.save(|record| record.know_mirrors.clear()).unwrap();
    let mut second = boot(&esp);
    second.keep().unwrap();
    assert!(second.check_previous_knows_mirrors().unwrap_err().to_string().contains("version 1 knows no"));
    stage(&mut second, "3").unwrap();
    let mut third = boot(&esp);
    third.keep().unwrap();
    third.check_previous_knows_mirrors().unwrap();
}

//! What the benchmarks share.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use crate::{ashlar_path, succeed};

pub fn rounds() -> usize {
    std::env::var("ROUNDS").map_or(5, |rounds| rounds.parse().expect("ROUNDS is a number"))
}

/// Runs those that the command line names, or else all.
pub fn run_parts(parts: &[(&str, &dyn Fn())]) {
    let named: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    parts
        .iter()
        .filter(|(name, _)| named.is_empty() || named.iter().any(|it| it == name))
        .for_each(|(_, part)| part());
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// Seconds, and megabytes of memory at its peak.
pub fn build(project: &Path) -> (f64, f64) {
    let (report, mut timed) = (project.join("time"), Command::new("/usr/bin/time"));
    timed.args(["-f", "%M", "-o"]).arg(&report).arg(ashlar_path()).arg("-C").arg(project).arg("build");
    let time = seconds(|| succeed(&mut timed));
    (time, fs::read_to_string(report).unwrap().trim().parse::<f64>().unwrap() * 1024.0 / 1e6)
}

/// The same for a build that finds no earlier output.
pub fn clean_build(project: &Path) -> (f64, f64) {
    fs::remove_dir_all(project.join("out")).unwrap();
    build(project)
}

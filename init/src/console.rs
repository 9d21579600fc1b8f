//! The console.

pub fn say(line: &str) {
    eprintln!("{line}");
}

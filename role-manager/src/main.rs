//! The role manager as init starts it. Its stderr is the journal.

use std::fs;
use std::io::{self, Write};

use anyhow::{Context, Result};
use ashlar_formats::image::INFO_PATH;

struct Stderr;

impl log::Log for Stderr {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("ashlar")
    }

    fn log(&self, record: &log::Record) {
        let level = match record.level() {
            log::Level::Error => "error: ",
            log::Level::Warn => "warning: ",
            _ => "",
        };
        if self.enabled(record.metadata()) {
            // A journal that takes no more is no reason to stop.
            let _ = io::stderr().write_all(format!("{level}{}\n", record.args()).as_bytes());
        }
    }

    fn flush(&self) {}
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    log::set_logger(&Stderr)?;
    log::set_max_level(log::LevelFilter::Info);
    let image = fs::read(INFO_PATH).with_context(|| format!("cannot read {INFO_PATH}"))?;
    let image = serde_json::from_slice(&image).with_context(|| format!("{INFO_PATH} is damaged"))?;
    ashlar_role_manager::run(image).await;
    Ok(())
}

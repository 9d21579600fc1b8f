//! Ashlar's PID 1.

mod clock;
mod config;
mod console;
mod duty;
mod files;
mod install;
mod netboot;
mod network;
mod node;
mod pstore;
mod storage;
mod uptime;
mod watchdog;

fn main() {}

//! What the status page shows. On a small screen the log gives way first, and the key never does.

use ashlar_api::identity::NodeKey;
use ashlar_formats::control::LogRecord;
use ashlar_formats::status::{ServiceState, Status};
use ashlar_formats::text::printable;
use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Margin, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Paragraph, Widget, Wrap};

use super::LOG_LINES;

pub struct Page {
    pub status: Status,
    pub key: Option<NodeKey>,
    /// The oldest first.
    pub log: Vec<LogRecord>,
}

fn text(text: impl AsRef<str>) -> Span<'static> {
    printable(text.as_ref()).replace('\t', " ").into()
}

fn list(items: &[impl ToString]) -> Span<'static> {
    let items: Vec<String> = items.iter().map(ToString::to_string).collect();
    text(if items.is_empty() { "none".into() } else { items.join("  ") })
}

fn section(title: &str, area: Rect, buffer: &mut Buffer) -> Rect {
    let block = Block::new().borders(Borders::TOP).title(format!("{title} ").light_cyan());
    let inner = block.inner(area);
    block.render(area, buffer);
    inner
}

impl Page {
    pub fn add(&mut self, record: LogRecord) {
        self.log.insert(self.log.partition_point(|earlier| earlier.uptime_ms <= record.uptime_ms), record);
        if self.log.len() > LOG_LINES as usize {
            self.log.remove(0);
        }
    }

    fn title(&self) -> Line<'static> {
        let Status { network, image, version, .. } = &self.status;
        let (word, colour) = match &self.status {
            Status { ready: true, .. } => (" READY ", Color::Green),
            Status { failures, .. } if !failures.is_empty() => (" FAILED ", Color::Red),
            _ => (" NOT READY ", Color::Blue),
        };
        let name = text(format!("  {}  ", network.hostname)).white();
        Line::from_iter([word.white().bg(colour), name, text(format!("{image} {version}"))])
    }

    fn facts(&self) -> Vec<Line<'static>> {
        let Status { boot, storage, network, roles, config, .. } = &self.status;
        let key = match &self.key {
            Some(NodeKey { fingerprint, temporary: false }) => text(fingerprint.to_string()).white(),
            Some(NodeKey { fingerprint, .. }) => text(format!("{fingerprint} (temporary)")).light_yellow(),
            None => text("waiting for storage"),
        };
        let place = boot.slot.map_or(boot.mode.name().into(), |slot| format!("slot {slot:?}"));
        let secure = if boot.secure_boot { "on" } else { "off" };
        let encrypted = if storage.encrypted { "encrypted" } else { "not encrypted" };
        let usage = storage.usage.map(|usage| format!(", {usage}")).unwrap_or_default();
        let trial = config.on_trial.then(|| ("Config", text("on trial").light_yellow()));
        let facts = [
            ("Key", key),
            ("Addresses", list(&network.addresses)),
            ("Roles", list(roles)),
            ("Boot", text(format!("{place}, Secure Boot {secure}, Linux {}", boot.kernel))),
            ("Storage", text(format!("{}, {encrypted}{usage}", storage.state))),
        ];
        let line = |(label, value)| Line::from_iter([format!("{label:11}").light_cyan(), value]);
        let mirror = storage.mirror.as_ref().map(|mirror| ("Mirror", text(mirror.to_string())));
        facts.into_iter().chain(mirror).chain(trial).map(line).collect()
    }

    fn problems(&self) -> Vec<Line<'static>> {
        let (failures, warnings) = (&self.status.failures, self.status.all_warnings());
        let failures = failures.values().map(|cause| text(cause).light_red());
        failures.chain(warnings.map(|warning| text(warning).light_yellow())).map(Line::from).collect()
    }

    /// Those that need attention first.
    fn services(&self) -> Vec<Line<'static>> {
        let mut services: Vec<_> = self.status.services.iter().collect();
        services.sort_by_key(|(_, service)| service.state.is_healthy());
        let width = services.iter().map(|(name, _)| name.len()).max().unwrap_or(0).max(9);
        let lines = services.into_iter().map(|(name, service)| {
            let colour = match service.state {
                ServiceState::Healthy | ServiceState::Finished => Color::LightGreen,
                ServiceState::Waiting | ServiceState::Starting | ServiceState::Stopping => Color::LightYellow,
                _ => Color::LightRed,
            };
            let restarts = (service.restarts > 0).then(|| format!("restarts: {}  ", service.restarts));
            Line::from_iter([
                text(format!("{name:width$}  ")),
                format!("{:12}", service.state).fg(colour),
                text(restarts.unwrap_or_default() + service.detail.as_deref().unwrap_or_default()),
            ])
        });
        lines.collect()
    }
}

impl Widget for &Page {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let area = area.inner(Margin::new(1, 0));
        let (facts, problems, services) = (self.facts(), self.problems(), self.services());
        // Breaking at words can leave the end of each row empty.
        let columns = usize::from(area.width.saturating_sub(10).max(1));
        let problem_rows = problems.iter().map(|line| line.width().div_ceil(columns)).sum();
        let titled = |rows: usize| if rows == 0 { 0 } else { rows + 2 };
        // The last row is for the hint.
        let mut left = area.height.saturating_sub(1);
        let heights =
            [2, facts.len() + 1, titled(problem_rows), titled(services.len()), usize::MAX].map(|rows| {
                let height = u16::try_from(rows).unwrap_or(u16::MAX).min(left);
                left -= height;
                Constraint::Length(height)
            });
        let [title, facts_area, problems_area, services_area, log_area, hint] =
            Layout::vertical(heights.into_iter().chain([Constraint::Length(1)])).areas(area);

        self.title().render(title, buffer);
        Paragraph::new(facts).render(facts_area, buffer);
        let problems = Paragraph::new(problems).wrap(Wrap { trim: true });
        problems.render(section("Problems", problems_area, buffer), buffer);
        Paragraph::new(services).render(section("Services", services_area, buffer), buffer);
        let log_area = section("Log", log_area, buffer);
        let recent = &self.log[self.log.len().saturating_sub(log_area.height.into())..];
        let line = |record: &LogRecord| {
            let seconds = record.uptime_ms as f64 / 1e3;
            Line::from(text(format!("{seconds:9.1}  {:6}  {}", record.source, record.text)))
        };
        Paragraph::new(recent.iter().map(line).collect::<Vec<_>>()).render(log_area, buffer);
        "Alt+F1: plain log   Alt+F2: this page".light_cyan().into_right_aligned_line().render(hint, buffer);
    }
}

#[cfg(test)]
mod tests {
    use ashlar_formats::signed::PublicKey;
    use ashlar_formats::status::ServiceStatus;

    use super::*;

    fn troubled() -> Page {
        let mut status = Status { image: "demo".into(), version: "1.2\x1b[2J".into(), ..Status::default() };
        status.failures.insert("storage".into(), format!("{} run unlock", "the volume is locked;".repeat(5)));
        let healthy = ServiceStatus { state: ServiceState::Healthy, ..ServiceStatus::default() };
        status.services = (0..100).map(|n| (format!("good{n}"), healthy.clone())).collect();
        status.services.insert("zebra".into(), ServiceStatus { state: ServiceState::Unhealthy, ..healthy });
        Page {
            status,
            key: Some(NodeKey { fingerprint: PublicKey([1; 32]).into(), temporary: true }),
            log: Vec::new(),
        }
    }

    fn drawn(page: &Page, width: u16, height: u16) -> String {
        let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
        page.render(buffer.area, &mut buffer);
        buffer.content.iter().map(|cell| cell.symbol()).collect()
    }

    #[test]
    fn a_small_screen_keeps_the_key_the_whole_cause_and_the_sick_service() {
        let screen = drawn(&troubled(), 80, 25);
        let key = format!("{} (temporary)", PublicKey([1; 32]).fingerprint());
        for wanted in ["FAILED", r"demo 1.2\u{1b}[2J", &key, "run unlock", "zebra      unhealthy"] {
            assert!(screen.contains(wanted), "{wanted} is not in {screen}");
        }
    }

    #[test]
    fn the_log_ends_with_its_newest_line_on_a_screen_of_any_size() {
        let mut page = Page { status: Status::default(), ..troubled() };
        for ms in (0..200).rev() {
            page.add(LogRecord {
                time_ms: 0,
                uptime_ms: ms,
                source: "init".into(),
                text: format!("line {ms}."),
            });
        }
        let shown = [(0, 0), (1, 1), (3, 200), (80, 25), (240, 67)]
            .map(|(width, height)| drawn(&page, width, height));
        assert_eq!(shown.map(|screen| screen.contains("line 199.")), [false, false, false, true, true]);
    }
}

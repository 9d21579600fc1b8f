//! Draws the phases of boots as an SVG.

use std::fmt::Write;

/// A name, and seconds from power-on.
pub type Bar = (String, f64, f64);

const LEFT: f64 = 150.0;
const WIDTH: f64 = 560.0;
const ROW: u32 = 20;

pub fn svg(boots: &[(&str, Vec<Bar>)], floor: f64) -> String {
    let longest = boots.iter().flat_map(|(_, bars)| bars).map(|bar| bar.2).fold(floor, f64::max);
    let x = |seconds: f64| LEFT + seconds / longest * WIDTH;
    let (mut body, mut y) = (String::new(), ROW);
    for (name, bars) in boots {
        y += ROW;
        writeln!(body, r#"<text x="8" y="{y}" font-weight="bold">{name}</text>"#).unwrap();
        for (phase, start, end) in bars {
            y += ROW;
            let (left, right, top) = (x(*start), x(*end), y - 12);
            writeln!(
                body,
                r##"<text x="16" y="{y}">{phase}</text><rect x="{left:.0}" y="{top}" width="{:.0}" height="15" fill="#47a"/><text x="{:.0}" y="{y}">{:.1} s</text>"##,
                right - left,
                right + 5.0,
                end - start
            )
            .unwrap();
        }
        y += ROW / 2;
    }
    let (line, height) = (x(floor), y + ROW / 2);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="770" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
<path d="M{line:.0} 24V{y}" stroke="#c43" stroke-dasharray="4"/><text x="{line:.0}" y="18" text-anchor="middle" fill="#c43">the floor, {floor:.1} s</text>
{body}</svg>
"##
    )
}

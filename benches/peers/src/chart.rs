//! Draws one bar for each workload.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

pub fn draw(path: &Path, gains: &[(String, f64)]) -> Result<()> {
    const BAR: RGBColor = RGBColor(46, 110, 170);
    let area = SVGBackend::new(path, (760, 110 + 34 * gains.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let widest = gains.iter().map(|(_, gain)| *gain).fold(1.0, f64::max);
    let rows: Vec<_> = gains.iter().rev().collect();
    let mut chart = ChartBuilder::on(&area)
        .caption("How many times better than tuned tonic (the line is 1)", ("sans-serif", 22))
        .margin(14)
        .x_label_area_size(28)
        .y_label_area_size(170)
        .build_cartesian_2d(0.0..widest * 1.12, -0.5..rows.len() as f64 - 0.5)?;
    let name = |row: &f64| {
        rows.get(row.round() as usize).map(|(name, _)| name.clone()).unwrap_or_default()
    };
    chart
        .configure_mesh()
        .disable_mesh()
        .y_labels(rows.len())
        .y_label_formatter(&name)
        .label_style(("sans-serif", 16))
        .draw()?;
    for (row, (_, gain)) in (0..).map(f64::from).zip(&rows) {
        chart.draw_series([Rectangle::new(
            [(0.0, row - 0.33), (*gain, row + 0.33)],
            BAR.filled(),
        )])?;
        let place = (gain + widest / 80.0, row + 0.17);
        chart.draw_series([Text::new(format!("{gain:.1}×"), place, ("sans-serif", 16))])?;
    }
    chart.draw_series([PathElement::new([(1.0, -0.5), (1.0, rows.len() as f64 - 0.5)], BLACK)])?;
    Ok(area.present()?)
}

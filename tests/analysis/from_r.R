# Writes the reference results for the example data to from_r.json: Rscript tests/analysis/from_r.R
# Run with R 4.5.3, GPArotation 2026.8.2, psych 2.6.1, pls 2.9.0 and FactoMineR 2.13.
suppressMessages({library(GPArotation); library(psych); library(pls); library(FactoMineR)})
x <- read.csv("examples/states.csv", row.names = 1)
e <- eigen(cor(x))
loadings <- e$vectors[, 1:3] %*% diag(sqrt(e$values[1:3]))

sort_and_orient <- function(a) {
  a <- unclass(a)[, order(-colSums(a^2))]
  unname(a %*% diag(sign(colSums(a))))
}
rotated <- loadings
for (i in 1:50) rotated <- unclass(varimax(rotated, eps = 1e-14)$loadings)
rotate_oblimin <- function(...) sort_and_orient(GPFoblq(rotated, method = "oblimin", eps = 1e-7, maxit = 1e5, ...)$loadings)

kmo <- KMO(cor(x))
bartlett <- cortest.bartlett(cor(x), 50)
regression <- pcr(x$Income ~ as.matrix(x[, -1]), scale = TRUE, validation = "CV",
                  segments = split(1:50, 0:49 %% 5))
factominer <- PCA(x, ncp = 3, graph = FALSE)

jsonlite::write_json(list(
  varimax = sort_and_orient(rotated),
  promax = sort_and_orient(promax(rotated)$loadings),
  quartimax = sort_and_orient(GPForth(loadings, method = "quartimax", normalize = TRUE, eps = 1e-7, maxit = 1e5)$loadings),
  oblimin = rotate_oblimin(normalize = TRUE),
  oblimin_raw = rotate_oblimin(normalize = FALSE),
  oblimin_gamma = rotate_oblimin(normalize = TRUE, methodArgs = list(gam = -0.5)),
  kmo = kmo$MSA, kmo_per_variable = unname(kmo$MSAi), chi2 = bartlett$chisq, p_value = bartlett$p.value,
  cv_error = as.vector(RMSEP(regression, estimate = "CV", intercept = FALSE)$val),
  row_cos2 = unname(factominer$ind$cos2[1:3, ]), row_contributions = unname(factominer$ind$contrib[1:3, ] / 100),
  variable_cos2 = unname(factominer$var$cos2), variable_contributions = unname(factominer$var$contrib / 100)
), "tests/analysis/from_r.json", digits = I(9), auto_unbox = TRUE)

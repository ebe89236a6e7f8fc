//go:build !race

package shm

func tellRaceDetector() {}

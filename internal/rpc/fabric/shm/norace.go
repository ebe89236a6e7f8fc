//go:build !race

package shm

func showOrder() {}

! Writes a file in each of Fortran's forms. A long sequential record has its
! length filled in afterwards.
program checkpoint
  implicit none
  integer :: i, unit
  real(8) :: field(200000), back(1000)
  field = [(sqrt(real(i, 8)), i = 1, size(field))]

  open (newunit=unit, file='sequential', form='unformatted')
  do i = 1, 4
    write (unit) i, field
    write (unit) field(:i*100)
  end do
  backspace (unit)
  endfile (unit)
  close (unit)

  open (newunit=unit, file='stream', form='unformatted', access='stream')
  write (unit) field, field
  write (unit, pos=17) field(:5)
  close (unit)

  open (newunit=unit, file='direct', form='unformatted', access='direct', recl=8000)
  do i = 199, 1, -1
    write (unit, rec=i) field(i*1000:i*1000 + 999)
  end do
  read (unit, rec=1) back
  if (any(back /= field(1000:1999))) error stop 'a record reads back wrong'
  close (unit)

  open (newunit=unit, file='formatted')
  write (unit, '(4es24.16)') field(:50000)
  close (unit)
end program
